"""How many planted faults verification catches: python -m benchmarks.planted_faults [SEEDS]

A fault counts if it changes an output by more than the tolerance on four batches that verification never sees.
"""

import sys

from tests.support.faults import FAULTS, Planter


def main(seeds: int) -> None:
    print("| Fault | fp32 | fp16 |\n|---|--:|--:|")
    planters, escaped = {precision: Planter(precision) for precision in ("fp32", "fp16")}, []
    for kind in FAULTS:
        cells = []
        for precision, planter in planters.items():
            outcomes = [planter.plant(kind, seed) for seed in range(seeds)]
            counted = [is_caught for error, is_caught in outcomes if error > 1]
            cells.append(f"{sum(counted)} of {len(counted)}")
            escaped += [(kind, precision, error) for error, is_caught in outcomes if error > 1 and not is_caught]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)
    for kind, precision, error in escaped:
        print(f"Not caught: {kind} in {precision}, at {error:.2f} times the tolerance")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
