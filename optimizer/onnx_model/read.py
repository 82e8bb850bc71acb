"""Read a model from a file, a folder, the Hugging Face hub or an object in memory."""

import os
import re
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from ..errors import Error, one_line
from .data_files import DataFiles
from .light_model import LightModel, lighten
from .validate import require_sane
from .wire import parse_lightly

# A path, a Hugging Face id, an onnx.ModelProto, a gs.Graph, a torch.onnx.ONNXProgram or, in `read_source`, a Result.
Model = Any

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_USUAL = ("model.onnx", "onnx/model.onnx")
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
        return _read_file(locate(model))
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


def locate(name: str | os.PathLike[str]) -> Path:
    """The path of the ONNX file that `name` refers to, downloaded if necessary."""
    path = Path(name)
    try:
        if path.is_dir():
            files = [f.relative_to(path).as_posix() for pattern in ("*", "onnx/*") for f in path.glob(pattern)]
            return path / _choose(files, f"folder {path}")
        if path.exists():
            return path
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if (
        isinstance(name, str)
        and _HUB_ID.fullmatch(name)
        and path.suffix.lower() != ".onnx"
        and not path.parent.is_dir()
    ):
        return _download(name)
    raise Error(f"{path}: no such file or folder; give an ONNX file, a folder that holds one, or a Hugging Face id")


def _choose(files: list[str], where: str) -> str:
    found = sorted(file for file in files if file.lower().endswith(".onnx"))
    if not found:
        raise Error(f"{where} has no ONNX file; export the model to ONNX first")
    usual = [file for file in _USUAL if file in found]
    if not usual and len(found) > 1:
        raise Error(f"{where} has several ONNX files ({', '.join(found[:6])}); give the path of one")
    return (usual or found)[0]


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    try:
        try:
            files = list_repo_files(repository)
        except Exception:  # offline, perhaps
            files = [file for file in _USUAL if isinstance(try_to_load_from_cache(repository, file), str)]
            if not files:
                raise
        chosen = _choose(files, f"Hugging Face repository {repository}")
        for file in files:
            if file.startswith((f"{chosen}_data", f"{chosen}.data")):
                hf_hub_download(repository, file)
        return Path(hf_hub_download(repository, chosen))
    except Error:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise Error(
            f"{repository} is not a file, and could not be downloaded from Hugging Face: {one_line(error, 200)}"
        ) from None


def _read_file(path: Path) -> LightModel:
    files = DataFiles(path)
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
    return lighten(model, files)
