"""What TensorRT-RTX reserves for a layer's activations, by length: python -m benchmarks.activation_memory"""

import tempfile
from pathlib import Path

import trtfuse
from benchmarks.encoder import Config, encoder

LENGTHS = (256, 512, 1024)


def megabytes(precision: str, varlen: str, longest: int) -> float:
    source = encoder(Config(layers=1, vocab=50, positions=longest))
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"batch": "1:8:32", "seq": f"1:128:{longest}"}
        result = trtfuse.build(source, Path(folder, "e"), precision, varlen, gpus=[89], verify=False, **sizes)
    return result.report.engine["activation_bytes"] / 1e6


if __name__ == "__main__":
    for precision, varlen in (("fp16", "off"), ("fp16", "packed"), ("fp32", "off")):
        found = ", ".join(f"{megabytes(precision, varlen, longest):,.0f} MB at {longest}" for longest in LENGTHS)
        print(f"{precision}, varlen {varlen:6} {found}", flush=True)
