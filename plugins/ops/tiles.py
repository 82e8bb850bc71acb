"""The attention kernel's tile sizes, from the table that `make tune` writes.

A row's `measured` names the GPU that it was timed on. Where it is null, the tile is only known to compile within
the limits on shared memory and registers.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).with_name("tiles.json")


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int  # for each thread. With no limit, the assembler spills a few to fit one more block on an SM.


class Key(NamedTuple):
    arch: int
    half: bool
    head_size: int  # the largest that the row serves
    biased: bool


def read_rows(path: Path) -> dict[Key, dict[str, Any]]:
    return {Key(*(row[name] for name in Key._fields)): row for row in json.loads(path.read_text())}


@functools.cache
def rows() -> dict[Key, dict[str, Any]]:
    return read_rows(TABLE)


def attention_tile(arch: int, dtype: str, block_d: int, biased: bool) -> Tile:
    """The tile for these settings. An architecture with no rows uses those of the nearest older one."""
    archs = {key.arch for key in rows()}
    nearest = max((known for known in archs if known <= arch), default=min(archs))
    return Tile(*rows()[Key(nearest, dtype != "float32", max(32, block_d), biased)]["tile"])
