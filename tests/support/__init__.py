"""What several tests share. The benchmarks use some of it too."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
