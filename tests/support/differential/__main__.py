"""Run a range of seeds. Print each failure, and the counts."""

import argparse
import sys
from collections import Counter

from .judge import judge

parser = argparse.ArgumentParser(prog="python -m tests.support.differential", description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("last", type=int, nargs="?", help="included; the default is the first")
parser.add_argument("--verbose", action="store_true", help="also print the seeds that pass or are refused")
arguments = parser.parse_args()

counts, failed = Counter(), []
for seed in range(arguments.first, (arguments.last or arguments.first) + 1):
    outcome = judge(seed)
    counts[outcome.kind] += 1
    failed += [seed] if outcome.is_failure else []
    if outcome.is_failure or arguments.verbose:
        print(f"seed {seed} {outcome.kind}: {outcome.detail}\n    {outcome.model}", flush=True)
print(f"{counts.total()} seeds:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
if failed:
    print("failed:", *failed)
    sys.exit(1)
