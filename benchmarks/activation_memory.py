"""What TensorRT-RTX reserves for activations, by length: python -m benchmarks.activation_memory"""

import tempfile
from pathlib import Path

import trtfuse
from benchmarks.embedder import MODERNBERT_BASE, QWEN3_SMALL, embedder
from benchmarks.encoder import Config, encoder
from trtfuse.onnx_model.light_model import LightModel

LENGTHS, LONG = (256, 512, 1024), (2048, 8192, 32768)
# The second of ModernBERT's layers has a window.
EMBEDDERS = {"ModernBERT-base": MODERNBERT_BASE._replace(layers=2), "Qwen3-0.6B": QWEN3_SMALL._replace(layers=1)}


def megabytes(source: LightModel, precision: str, varlen: str, batch: int, longest: int, tokens: int = 0) -> str:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"batch": (1, min(8, batch), batch), "seq": (1, 128, longest)}
        sizes |= {"tokens": (1, 1024, tokens)} if tokens else {}
        result = trtfuse.build(source, Path(folder, "e"), precision, varlen, gpus=[89], verify=False, **sizes)
    return f"{result.report.engine['activation_bytes'] / 1e6:,.0f} MB at {longest}"


if __name__ == "__main__":
    for precision, varlen in (("fp16", "off"), ("fp16", "packed"), ("fp32", "off")):
        sources = {longest: encoder(Config(layers=1, vocab=50, positions=longest)) for longest in LENGTHS}
        found = [megabytes(source, precision, varlen, 32, longest) for longest, source in sources.items()]
        print(f"BERT-base, {precision}, varlen {varlen}: {', '.join(found)}", flush=True)
    found = megabytes(encoder(Config(layers=1, vocab=50)), "fp16", "packed", 512, 512, tokens=16384)
    print(f"BERT-base, fp16, varlen packed, 512 sequences and 16,384 tokens: {found}", flush=True)
    for name, shape in EMBEDDERS.items():
        for varlen in ("off", "packed"):
            found = [megabytes(embedder(shape._replace(vocab=50)), "fp16", varlen, 4, longest) for longest in LONG]
            print(f"{name}, fp16, varlen {varlen}: {', '.join(found)}", flush=True)
