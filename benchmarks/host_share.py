"""What a call to an engine costs the host, with a GPU that does nothing: python -m benchmarks.host_share [REVISION]

With a git revision, that version of trtfuse runs the same engines, in processes that take turns with this one's.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import trtfuse
from benchmarks import idle_gpu
from benchmarks.encoder import Config, encoder
from trtfuse.timing import interleaved

HIDDEN, ROUNDS = 768, 5


class Case(NamedTuple):
    varlen: str
    batch: int
    seq: int
    padding: str


CASES = [
    Case("packed", 32, 384, "half"),
    Case("packed", 32, 384, "no"),
    Case("off", 32, 384, "half"),
    Case("packed", 1, 128, "no"),
    Case("off", 1, 128, "no"),
]


def measure(folder: Path, case: Case) -> dict[str, float]:
    """Median seconds for a call with a tokenizer's padded arrays, and for one copy of its output."""
    lengths = np.linspace(1, case.seq, case.batch).round() if case.padding == "half" else np.full(case.batch, case.seq)
    mask = (np.arange(case.seq) < lengths[:, None]).astype(np.int64)
    inputs = {"input_ids": 7 * mask, "attention_mask": mask, "token_type_ids": 0 * mask}
    output = np.ones((case.batch, case.seq, HIDDEN), np.float32)
    with trtfuse.load(folder / case.varlen) as session:
        calls = {"call": lambda _: session.run(inputs), "copy": lambda _: output.copy()}
        seconds = interleaved(calls, runs=30 if case.batch > 1 else 3000, warm_up=10)
    return {name: float(np.median(own)) for name, own in seconds.items()}


def child(folder: Path) -> None:
    idle_gpu.install(json.loads((folder / "off.json").read_bytes())["tensorrt"]["version"], HIDDEN)
    print(json.dumps([measure(folder, case) for case in CASES]))


def _checked_out(revision: str, folder: Path) -> Path:
    """What to put on the path to import that revision."""
    archive = subprocess.run(["git", "archive", revision], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run(["make", "--silent", "-C", folder, "tree"], check=True)
    return folder / "build/tree"


def main(revision: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, environments = Path(name), {"now": dict(os.environ)}
        if revision:
            environments[revision] = os.environ | {"PYTHONPATH": str(_checked_out(revision, folder))}
        for varlen in ("off", "packed"):
            trtfuse.build(encoder(Config(1, HIDDEN, 12, 50)), folder / varlen, varlen=varlen, gpus=[89], verify=False)
        rounds: dict[str, list[list[dict[str, float]]]] = {version: [] for version in environments}
        for _ in range(ROUNDS):
            for version, environment in environments.items():
                command = [sys.executable, "-m", "benchmarks.host_share", "--child", name]
                rounds[version].append(json.loads(subprocess.check_output(command, env=environment)))
    for index, case in enumerate(CASES):
        calls = {version: np.median([one[index]["call"] for one in own]) for version, own in rounds.items()}
        copies = np.median([one[index]["call"] / one[index]["copy"] for one in rounds["now"]])
        line = (
            f"varlen {case.varlen:6} {case.batch:2}x{case.seq} {case.padding:4} padding: {1e3 * calls['now']:7.3f} ms"
        )
        line += f", {copies:.2f}x one copy of the output"
        if revision:
            line += f", {calls['now'] / calls[revision]:.2f}x the {1e3 * calls[revision]:.3f} ms of {revision}"
        print(line)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(Path(sys.argv[2]))
    else:
        main(*sys.argv[1:])
