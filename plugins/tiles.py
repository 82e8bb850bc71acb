"""Tile sizes of the attention kernel."""

from typing import NamedTuple


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def attention_tile(arch: int, dtype: str, block_d: int, biased: bool) -> Tile:
    if dtype == "float32":
        return Tile(32, 32, 4, 1) if block_d <= 64 else Tile(16, 16, 4, 1)
    return Tile(64, 64 if block_d <= 64 and not biased else 32, 4, 2 if block_d <= 64 else 1)
