"""The module that Triton Inference Server gives its Python backend, and a replica that runs on it."""

import contextlib
import importlib
import json
import sys
from types import SimpleNamespace
from typing import NamedTuple


class TritonError(NamedTuple):
    message: str
    code: str


TritonError.INVALID_ARG, TritonError.INTERNAL = "INVALID_ARG", "INTERNAL"


def _tensor(name, value):
    return SimpleNamespace(name=lambda: name, as_numpy=lambda: value)


def _response(tensors, error=None):
    message, code = error or ("", "OK")
    return SimpleNamespace(message=message, code=code, outputs={one.name(): one.as_numpy() for one in tensors})


SERVER = SimpleNamespace(TritonError=TritonError, Tensor=_tensor, InferenceResponse=_response)


def request(**arrays):
    tensors = [_tensor(name, value) for name, value in arrays.items()]
    return SimpleNamespace(inputs=lambda: tensors, parameters=lambda: "")


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", SERVER)
    backend = importlib.import_module("trtfuse.serving.backend")
    monkeypatch.setattr(backend, "server", SERVER)
    monkeypatch.setattr(backend, "_require_intact_tensors", lambda: None)
    return backend


@contextlib.contextmanager
def started(model, folder, file, kind="CPU"):
    """`model` is a `TritonPythonModel`, which is to serve `folder/1/file`."""
    model.initialize(
        {
            "model_config": json.dumps({"parameters": {"file": {"string_value": file}}}),
            "model_repository": str(folder),
            "model_version": "1",
            "model_instance_kind": kind,
            "model_instance_device_id": "0",
        }
    )
    yield model
    model.finalize()
