"""The JSON file beside an engine, which says what can run it and what it takes."""

import hashlib
import json
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from trtfuse.builder import Job
from trtfuse.export import version
from trtfuse.files import PathLike
from trtfuse.plugins.errors import Error
from trtfuse.report import Report

FORMAT = 1
_NEEDED = ("tensorrt", "precision", "varlen", "plugins", "inputs", "outputs", "profiles", "sha256")


def metadata_path(engine: PathLike) -> Path:
    return Path(f"{engine}.json")


def describe_tensors(infos: list[onnx.ValueInfoProto]) -> list[dict[str, Any]]:
    """A shape has a name, or None, for each dynamic axis."""
    return [
        {
            "name": info.name,
            "dtype": helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type or onnx.TensorProto.FLOAT).name,
            "shape": [d.dim_value if d.dim_value > 0 else d.dim_param or None for d in info.type.tensor_type.shape.dim],
        }
        for info in infos
    ]


def describe_engine(
    engine: Path, model: onnx.ModelProto, report: Report, job: Job, built: dict[str, Any], jit: bool
) -> dict[str, Any]:
    with open(engine, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "format": FORMAT,
        "trtfuse": version(),
        "tensorrt": {"flavour": job.flavour, "version": built["version"]},
        "gpus": built["gpus"],
        "precision": report.precision,
        "varlen": report.varlen,
        "target": report.target,
        "plugins": {op_type: "jit" if jit else "aot" for op_type in job.plugins},
        "inputs": describe_tensors(list(model.graph.input)),
        "outputs": describe_tensors(list(model.graph.output)),
        "profiles": job.profiles,
        "bytes": engine.stat().st_size,
        "sha256": digest,
    }


def read_engine_metadata(engine: PathLike) -> dict[str, Any]:
    path = metadata_path(engine)
    try:
        metadata = json.loads(path.read_bytes())
        if metadata["format"] > FORMAT:
            raise Error(f"{path} is in format {metadata['format']}, and this trtfuse reads {FORMAT}; upgrade it")
        return metadata | {key: metadata[key] for key in _NEEDED}
    except OSError as error:
        raise Error(f"cannot read {path}, which `trtfuse build` writes beside the engine: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise Error(f"{path} is not an engine's metadata; build the engine again") from None
