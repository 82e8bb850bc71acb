"""The model that the server's Python backend runs. Stored repositories import it by this name."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from ..errors import Error
from ..runtime.backends import open_backend
from ..runtime.session import Session
from ..runtime.texts import TextRunner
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

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        if self._texts:
            parameters = [json.loads(request.parameters() or "{}") for request in requests]
            answers = answer_with_text(self._session, self._interface, self._texts, inputs, parameters)
        else:
            answers = answer(self._session, self._interface, inputs)
        return [
            server.InferenceResponse([], server.TritonError(str(result), server.TritonError.INVALID_ARG))
            if isinstance(result, Error)
            else server.InferenceResponse([server.Tensor(name, value) for name, value in result.items()])
            for result in answers
        ]

    def finalize(self) -> None:
        self._session.close()


def _require_intact_tensors() -> None:
    """A stub that was built for NumPy 1 reads the element size of NumPy 2's arrays as 0, and says nothing."""
    rows = [[0, 1, 2], [3, 4, 5]]
    tensor = server.Tensor("test", np.array(rows, np.float32))
    if np.from_dlpack(tensor).nbytes != 24 or server.Tensor.from_dlpack("test", tensor).as_numpy().tolist() != rows:
        raise Error(f"this server's Python stub corrupts the tensors of NumPy {np.__version__}; give it 'numpy<2'")
