"""How time and memory grow with depth, and a model over 2 GB from its file to an engine."""

import tempfile
from pathlib import Path

from benchmarks.processes import cost


def _show(label: str, source: Path, *command: object) -> None:
    size = sum(file.stat().st_size for file in source.parent.glob(f"{source.name}*")) / 1e6
    seconds, peak = cost("trtfuse", *command)
    print(f"{label:42} {size:5.0f} MB of weights: {seconds:5.1f} s, peak {peak:.0f} MB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "source.onnx"), Path(folder, "fused.onnx")
        for layers in (12, 120):
            cost("benchmarks.encoder", source, layers, 256, 4, 1000)
            _show(f"{layers} layers, optimize --no-verify", source, "optimize", source, "-o", output, "--no-verify")
        cost("benchmarks.encoder", source, 24, 1024, 16, 250002)  # the shape of XLM-RoBERTa-large
        _show("large, optimize --no-verify", source, "optimize", source, "-o", output, "--no-verify")
        _show("large, verify", source, "verify", source, output)
        flags = "--varlen", "packed", "--gpu", "sm_89"
        _show(f"large, build {' '.join(flags)}", source, "build", source, "-o", Path(folder, "model.engine"), *flags)


if __name__ == "__main__":
    main()
