"""Read a model from a file, a folder, the Hugging Face hub or an object in memory."""

import os
import re
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from trtfuse.passes.convert import all_nodes, subgraphs
from trtfuse.plugins.errors import Error, Unsupported, one_line

# A path, a Hugging Face id, an onnx.ModelProto, a gs.Graph or a torch.onnx.ONNXProgram.
Model = Any

MAX_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB, and fusing adds a little
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_USUAL = ("model.onnx", "onnx/model.onnx")
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the model",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    b"ftrt": "a TensorRT engine",
    b"vtrt": "a TensorRT-RTX engine",
}


def read_model(model: Model) -> onnx.ModelProto:
    """The model with all its weights. A ModelProto comes back as itself, so callers must not change it."""
    if isinstance(model, str | os.PathLike):
        return _read_file(locate(model))
    if isinstance(model, gs.Graph):
        model = gs.export_onnx(model.copy())
    elif hasattr(type(model), "model_proto"):  # torch.onnx.ONNXProgram, without importing torch
        model = model.model_proto
    if not isinstance(model, onnx.ModelProto):
        kinds = "a path, onnx.ModelProto, gs.Graph or torch.onnx.ONNXProgram"
        raise Error(f"a model must be {kinds}, not {type(model).__name__}")
    if external := _external_tensors(model):
        raise Error(f"the external data of {external[0].name!r} is not loaded; pass the model's path instead")
    if not model.graph.output:
        raise Error("the model has no outputs")
    return model


def resolve(model: Model) -> Model:
    """The file itself in place of a folder or a hub id."""
    return locate(model) if isinstance(model, str | os.PathLike) else model


def locate(name: str | os.PathLike[str]) -> Path:
    """The ONNX file that `name` means, downloaded if need be."""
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
    raise Error(f"{path}: no such file or folder")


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
        raise Error(f"{repository} is no file here, and Hugging Face did not give it: {one_line(error, 200)}") from None


def _read_file(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        kind = next((kind for start, kind in _LOOKALIKES.items() if data.startswith(start)), None)
        what = f"it is {kind}" if kind else "it is cut short or in another format" if data else "it is empty"
        raise Error(f"{path} is not an ONNX model: {what}")
    size = len(data)
    del data
    for tensor in _external_tensors(model):
        size += _load_external(tensor, path, MAX_BYTES - size)
    return model


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    nodes = [*all_nodes(model.graph.node), *(n for function in model.functions for n in all_nodes(function.node))]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [t for graph in graphs for t in graph.initializer] + [a.t for node in nodes for a in node.attribute]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _load_external(tensor: onnx.TensorProto, model: Path, room: int) -> int:
    """ONNX's own loader refuses symbolic links, and those are what the Hugging Face cache holds."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    if location.anchor or ".." in location.parts:
        raise Error(f"{model} names external data outside its folder: {location}")
    try:
        with open(model.parent / location, "rb") as file:
            offset, size = int(entries.get("offset", 0)), os.fstat(file.fileno()).st_size
            length = int(entries.get("length", size - offset))
            if min(offset, length) < 0 or offset + length > size:
                raise Error(f"external data {file.name} is too short for tensor {tensor.name!r}; copy it again")
            if length > room:
                raise _too_large(model)
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Error(f"cannot read {model.parent / location}, the external data of {model.name}: {cause}") from None
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return length


def _too_large(path: Path) -> Error:
    return Unsupported(f"{path} holds more than 2 GB, which is the most that trtfuse takes")
