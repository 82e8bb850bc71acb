"""The real MiniLM on real sentences, packed and in fp16 through our kernels, beside its source.

`python -m benchmarks.gpu.checkpoint` stores both for a machine with no network. To keep that file small, the
embeddings of words that the sentences lack are zeroed.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import trtfuse
from tests.support.sentences import cosines, tokenized
from trtfuse.files import write_bytes
from trtfuse.models import MODELS
from trtfuse.onnx_model.cpu_runner import GraphRunner
from trtfuse.onnx_model.read import read_model
from trtfuse.plugins.launch.gpu import gpu_arch
from trtfuse.sources.read import locate

CARRIED = Path("build/wheels/minilm.npz")
MIN_COSINE = 0.9999
Feed = dict[str, np.ndarray]


def download() -> tuple[onnx.ModelProto, Feed]:
    return onnx.load(locate(MODELS["minilm"].repository)), tokenized(MODELS["minilm"])


def store(model: onnx.ModelProto, feed: Feed, path: Path) -> None:
    """Changes `model`."""
    (table,) = (node.input[0] for node in model.graph.node if node.op_type == "Gather" and node.input[1] == "input_ids")
    (words,) = (tensor for tensor in model.graph.initializer if tensor.name == table)
    rows, ids = np.zeros(words.dims, np.float32), feed["input_ids"]
    rows[ids] = numpy_helper.to_array(words)[ids]
    words.CopyFrom(numpy_helper.from_array(rows, table))
    arrays: dict[str, Any] = feed | {"model": np.frombuffer(model.SerializeToString(), np.uint8)}
    np.savez_compressed(content := io.BytesIO(), **arrays)
    write_bytes(path, content.getvalue())


def restore(path: Path) -> tuple[onnx.ModelProto, Feed]:
    with np.load(path) as stored:
        feed = dict(stored)
    return onnx.load_from_string(feed.pop("model").tobytes()), feed


def compare(model: onnx.ModelProto, feed: Feed) -> dict[str, Any]:
    """On a GPU it runs three times: launched, captured and replayed."""
    real = feed["attention_mask"] == 1
    want = GraphRunner(read_model(model)).run(feed)["last_hidden_state"][real].astype(np.float64)
    result = trtfuse.optimize(model, "fp16", "packed", verify=False)
    with trtfuse.load(result.model, "kernels") as session:
        runs = [session.run(feed)["last_hidden_state"][real] for _ in range(3 if gpu_arch() else 1)]
        lowest = float(np.min([cosines(got, want) for got in runs]))
        return {
            "case": f"MiniLM, {len(real)} texts of {real.sum()} tokens, packed, fp16",
            "on": session.runs_on,
            "counts": result.report.counts,
            "lowest_cosine": lowest if np.isfinite(lowest) else None,
            "faults": [] if lowest >= MIN_COSINE else [f"a token's cosine is {lowest:.6f}, below {MIN_COSINE}"],
        }


def checkpoint_row(carried: Path = CARRIED) -> dict[str, Any]:
    try:
        return compare(*(restore(carried) if carried.exists() else download()))
    except (trtfuse.Error, RuntimeError) as error:
        advice = "" if carried.exists() else "; without a network, run `make gpu-wheels` elsewhere first"
        return {"case": "MiniLM", "lowest_cosine": None, "faults": [f"{error}{advice}"]}


def checkpoint_rows(device: str, toy: bool) -> Iterator[dict[str, Any]]:
    """The session finds the device by itself, and the model has no toy size."""
    yield checkpoint_row()


if __name__ == "__main__":
    store(*download(), CARRIED)
