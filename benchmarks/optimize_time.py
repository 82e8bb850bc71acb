"""`trtfuse optimize --no-verify` beside the other optimizers: python -m benchmarks.optimize_time MODEL"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import PEERS
from benchmarks.processes import Cost, cost

ROUNDS = 5


def main(model: Path) -> None:
    size = model.stat().st_size / 1e6
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.onnx")
        commands = {"trtfuse": ("trtfuse", "optimize", model, "-o", output, "--no-verify")}
        rounds: list[dict[str, Cost]] = []
        for _ in range(ROUNDS):
            rounds.append({})
            for name, command in (
                commands | {peer: ("benchmarks.peers", peer, model, output) for peer in PEERS}
            ).items():
                rounds[-1][name] = cost(*command)
                output.unlink()
    seconds = {name: statistics.median(costs[name].seconds for costs in rounds) for name in rounds[0]}
    for name, own in seconds.items():
        peak = max(costs[name].megabytes for costs in rounds)
        print(f"{name:12} {own:5.2f} s ({own / seconds['trtfuse']:.1f}x), peak {peak:.0f} MB ({peak / size:.1f}x file)")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
