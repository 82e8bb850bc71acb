"""Packed MiniLM against ONNX Runtime's own optimized model, on the CPU at 16x128."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import trtfuse
from benchmarks.peers import onnxruntime_optimizer
from trtfuse.models import MODELS
from trtfuse.onnx_model.read import locate
from trtfuse.timing import interleaved

BATCH, SEQ, RUNS = 16, 128, 40
LENGTHS = {"half padding": np.linspace(1, SEQ, BATCH).round(), "no padding": np.full(BATCH, SEQ)}


def main() -> None:
    source, options = locate(MODELS["minilm"].repository), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # its idle threads would slow the other
    with tempfile.TemporaryDirectory() as folder:
        onnxruntime_optimizer(str(source), str(path := Path(folder, "peer.onnx")))
        peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ours = trtfuse.load(trtfuse.optimize(source, varlen="packed").model)
    print(f"ours runs in {ours.runs_on}; the peer on the CPU")
    for label, lengths in LENGTHS.items():
        mask = (np.arange(SEQ) < lengths[:, None]).astype(np.int64)
        ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
        error = abs(ours.run(feed)["last_hidden_state"] - peer.run(None, feed)[0])[mask == 1].max()
        seconds = interleaved(
            {"peer": lambda _, x=feed: peer.run(None, x), "ours": lambda _, x=feed: ours.run(x)}, RUNS, 3
        )
        theirs, own = (1e3 * np.median(seconds[name]) for name in ("peer", "ours"))
        print(f"{label}: peer {theirs:.0f} ms, trtfuse {own:.0f} ms, {theirs / own:.2f}x; they differ by {error:.1g}")


if __name__ == "__main__":
    main()
