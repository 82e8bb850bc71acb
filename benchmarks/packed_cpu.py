"""A packed model on the CPU at 16x128: python -m benchmarks.packed_cpu [SOURCE]

The default is MiniLM, against the model that ONNX Runtime's own optimizer makes. Any other is timed against its source.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import trtfuse
from benchmarks.peers import onnxruntime_optimizer
from trtfuse.models import MODELS
from trtfuse.sources.read import locate
from trtfuse.timing import interleaved

BATCH, SEQ = 16, 128
LENGTHS = {"half padding": np.linspace(1, SEQ, BATCH).round(), "no padding": np.full(BATCH, SEQ)}


def main(given: str | None = None) -> None:
    source, options = locate(given or MODELS["minilm"].repository), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # its idle threads would slow the other
    with tempfile.TemporaryDirectory() as folder:
        path = source if given else Path(folder, "peer.onnx")
        if not given:
            onnxruntime_optimizer(str(source), str(path))
        peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ours = trtfuse.load(trtfuse.optimize(source, varlen="packed", verify=False))
    print(f"ours runs in {ours.runs_on}; the peer on the CPU")
    for label, lengths in LENGTHS.items():
        mask = (np.arange(SEQ) < lengths[:, None]).astype(np.int64)
        ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
        feed = {info.name: arrays[info.name] for info in peer.get_inputs()}
        error = abs(ours.run(feed)["last_hidden_state"] - peer.run(None, feed)[0])[mask == 1].max()
        calls = {"peer": lambda _, x=feed: peer.run(None, x), "ours": lambda _, x=feed: ours.run(x)}
        seconds = interleaved(calls, *((7, 1) if given else (40, 3)))
        theirs, own = (1e3 * np.median(seconds[name]) for name in ("peer", "ours"))
        print(f"{label}: peer {theirs:.0f} ms, trtfuse {own:.0f} ms, {theirs / own:.2f}x; they differ by {error:.1g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
