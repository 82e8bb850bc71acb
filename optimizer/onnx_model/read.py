"""Read a model from an ONNX file or an object in memory."""

import os
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from ..errors import Error, one_line
from .data_files import DataFiles
from .light_model import LightModel, lighten, stored_tensors
from .validate import require_sane
from .wire import IN_THE_MODEL, parse_lightly

# A file, an onnx.ModelProto, a gs.Graph or a torch.onnx.ONNXProgram. `resolve` also takes a folder, a Hugging Face id
# or a Result.
Model = Any

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the model",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    b"ftrt": "a TensorRT engine; give the ONNX file that it was built from",
    b"vtrt": "a TensorRT-RTX engine; give the ONNX file that it was built from",
}


def read_model(model: Model) -> LightModel:
    """Read and validate a model. `model` itself is not modified."""
    if isinstance(model, LightModel):
        return model
    if isinstance(model, str | os.PathLike):
        return _read_file(Path(model))
    if isinstance(model, gs.Graph):
        try:
            model = gs.export_onnx(model.copy())
        except Exception as error:  # GraphSurgeon raises whatever it meets
            raise Error(f"GraphSurgeon cannot export the graph: {one_line(error)}") from None
    elif hasattr(type(model), "model_proto"):  # torch.onnx.ONNXProgram, without importing torch
        model = model.model_proto
    if not isinstance(model, onnx.ModelProto):
        kinds = "a path, onnx.ModelProto, gs.Graph, torch.onnx.ONNXProgram or trtfuse.Result"
        raise Error(f"a model must be {kinds}, not {type(model).__name__}")
    if not model.graph.output:
        raise Error("the model has no outputs")
    require_sane(model)
    return lighten(model)


def external_locations(path: Path) -> list[str]:
    """The files that an ONNX file keeps weights in, as it names them."""
    entries = (entry for tensor in stored_tensors(_parsed(DataFiles(path))) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"} - {IN_THE_MODEL})


def _read_file(path: Path) -> LightModel:
    files = DataFiles(path)
    return lighten(_parsed(files), files)


def _parsed(files: DataFiles) -> onnx.ModelProto:
    path = files.model
    try:
        data = files.content(path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    try:
        model = parse_lightly(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        kind = next((kind for start, kind in _LOOKALIKES.items() if data[:32].startswith(start)), None)
        fault = "cut short, nested too deeply or in another format" if len(data) else "empty"
        raise Error(f"{path} is not an ONNX model: it is {kind or fault + '; export or copy it again'}")
    require_sane(model)
    return model
