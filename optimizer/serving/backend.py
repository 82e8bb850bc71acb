"""The model that the server's Python backend runs. Stored repositories import it by this name."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from ..errors import DeviceFault, Error, InvalidInput
from ..onnx_model.cpu_runner import Arrays
from ..runtime.backends import open_backend
from ..runtime.session import Session
from ..runtime.tasks.runner import TextRunner
from .batching import answer
from .config import takes_text
from .text_requests import answer_with_text


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _require_intact_tensors()
        file = json.loads(args["model_config"])["parameters"]["file"]["string_value"]
        device = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        backend = open_backend(Path(args["model_repository"], args["model_version"], file), device=device)
        self._session, self._interface = Session(backend), backend.metadata.interface
        text = backend.metadata.text if takes_text(backend.metadata) else None
        self._texts = TextRunner(backend, text) if text else None
        self._profiles = backend.profiles
        self._fault: DeviceFault | None = None

    def is_ready(self) -> bool:
        """The server asks this at each check of its readiness."""
        return self._fault is None

    def execute(self, requests: list[Any]) -> list[Any]:
        if self._fault is None:
            try:
                return [_response(result) for result in self._answer(requests)]
            except DeviceFault as error:
                self._fault = DeviceFault(f"the GPU has failed, so the server must be restarted: {error}")
        return [_response(self._fault) for _ in requests]

    def _answer(self, requests: list[Any]) -> list[Arrays | Error]:
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        if self._texts is None:
            return answer(self._session, self._interface, inputs, self._profiles)
        parameters = [json.loads(request.parameters() or "{}") for request in requests]
        return answer_with_text(self._session, self._interface, self._texts, inputs, parameters, self._profiles)

    def finalize(self) -> None:
        self._session.close()


def _response(result: Arrays | Error) -> Any:
    if not isinstance(result, Error):
        return server.InferenceResponse([server.Tensor(name, value) for name, value in result.items()])
    code = server.TritonError.INVALID_ARG if isinstance(result, InvalidInput) else server.TritonError.INTERNAL
    return server.InferenceResponse([], server.TritonError(str(result), code))


def _require_intact_tensors() -> None:
    """A stub that was built for NumPy 1 reads the element size of NumPy 2's arrays as 0, and says nothing."""
    rows = [[0, 1, 2], [3, 4, 5]]
    tensor = server.Tensor("test", np.array(rows, np.float32))
    if np.from_dlpack(tensor).nbytes != 24 or server.Tensor.from_dlpack("test", tensor).as_numpy().tolist() != rows:
        raise Error(f"this server's Python stub corrupts the tensors of NumPy {np.__version__}; give it 'numpy<2'")
