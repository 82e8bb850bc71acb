"""Check the kernels on a GPU, and time them and whole models beside their peers."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.gpu.checkpoint import checkpoint_row
from benchmarks.gpu.correctness import correctness
from benchmarks.gpu.eight_bits import eight_bit_rows
from benchmarks.gpu.embedders import embedder_rows
from benchmarks.gpu.kernels import attention_rows, norm_rows, rotary_rows
from benchmarks.gpu.large_tiles import large_tile_rows
from benchmarks.gpu.models import model_rows
from benchmarks.gpu.race import OURS
from trtfuse.files import json_bytes, write_bytes

_PEER_SECONDS = 400  # after this no more peers are compiled, so that the run ends within eight minutes
_TITLES = {
    "attention": "Attention",
    "large_tiles": "Attention within 48 KiB of shared memory, against tiles that take more",
    "norms": "Norms",
    "rotary": "Rotary",
    "eight_bits": "8 bits against our own fp16, without TensorRT",
    "embedders": "Rotary embedders: our kernels without TensorRT",
    "models": "Whole models: our kernels without TensorRT",
}


def _line(row: dict[str, Any]) -> str:
    times = ", ".join(
        f"{name} {f'{value:.1f} us' if value else 'not timed'}" for name, value in row["microseconds"].items()
    )
    ratio, target = row["ratio"], row["target"]
    verdict = f"{ratio:.2f}x" if ratio else "-"
    verdict += f" ({'meets' if ratio >= target else 'misses'} {target})" if ratio and target else ""
    failures = "".join(f"\n      {name} failed: {reason}" for name, reason in row["failed"].items())
    return f"  {row['case']:56} {verdict:20} {times}{failures}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu.json"))
    parser.add_argument("--toy", action="store_true", help="tiny sizes; runs without a GPU, and then times nothing")
    parser.add_argument("--no-checkpoint", action="store_true", help="leave out the real MiniLM")
    parser.add_argument("--only", nargs="+", choices=_TITLES, default=list(_TITLES), help="the tables to time")
    args, deadline = parser.parse_args(arguments), time.monotonic() + _PEER_SECONDS
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.toy:
        parser.error("PyTorch finds no GPU; --toy runs every step but the timing without one")
    name = torch.cuda.get_device_name() if device == "cuda" else "no GPU: Triton's interpreter"
    report: dict[str, Any] = {"device": name, "torch": torch.__version__, "triton": triton.__version__}
    print(f"{name}; torch {torch.__version__}, triton {triton.__version__}\nCorrectness")
    report["correctness"] = correctness(device, args.toy)
    if not args.no_checkpoint:
        report["correctness"].append(checkpoint_row())
    for row in report["correctness"]:
        cosine = f", lowest token cosine {row['lowest_cosine']:.6f}" if row.get("lowest_cosine") else ""
        print(f"  {row['case']:56} {'; '.join(row['faults']) or f'ok{cosine}'}")
    write_bytes(args.output, json_bytes(report))
    sections = [
        rows(device, args.toy) for rows in (attention_rows, large_tile_rows, norm_rows, rotary_rows, eight_bit_rows)
    ]
    sections += [rows(device, args.toy, deadline) for rows in (embedder_rows, model_rows)]
    for (key, title), rows in zip(_TITLES.items(), sections):
        if key not in args.only:
            continue
        print(title)
        for row in rows:
            print(_line(row), flush=True)
            report.setdefault(key, []).append(row)
            write_bytes(args.output, json_bytes(report))  # a run that is cut off keeps what it has
    is_wrong = any(row["faults"] for row in report["correctness"])
    return int(is_wrong or any(OURS in row["failed"] for key in args.only for row in report[key]))


if __name__ == "__main__":
    sys.exit(main())
