"""What it costs to keep attention within 48 KiB of shared memory: the table's tile beside tiles that need more.

These are launched through the CUDA driver, which opts in to the larger limit. No engine uses them.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu.correctness import on_device
from benchmarks.gpu.kernels import ATTENTION_TARGETS, TOKENS, lengths_around
from benchmarks.gpu.race import Call, race, speedup
from benchmarks.gpu.tables import OURS
from tests.support.kernel_cases import Case, attention_case, faults
from trtfuse.plugins.launch.gpu import gpu_arch
from trtfuse.plugins.ops.attention import FusedAttention
from trtfuse.plugins.ops.base import Launch
from trtfuse.plugins.ops.tiles import Tile
from trtfuse.runtime.backends.kernels_torch import run_plugin
from trtfuse.runtime.backends.torch_ops import to_numpy

# On sm_90 they take 56 to 112 KiB at head size 64, and twice that at 128.
LARGE = [Tile(*sizes, 255) for sizes in ((64, 64, 4, 3), (64, 128, 4, 2), (128, 64, 8, 3), (128, 128, 8, 3))]
_PACKED = FusedAttention("Packed")
_MOST_SHARED = 227 * 1024  # sm_90's limit. On a GPU with less, a tile that is too large fails and is listed so.


def large_launch(case: Case, tile: Tile, arch: int) -> Launch:
    return replace(_PACKED.launch(case.operands, case.attrs, arch, tile), max_shared=_MOST_SHARED)


def large_tile_rows(device: str, toy: bool) -> Iterator[dict[str, Any]]:
    """A ratio below 1 is speed that the limit gives up."""
    for head_size, mean in [(64, 4)] if toy else itertools.product((64, 128), ATTENTION_TARGETS):
        sizes = {"heads": 2 if toy else 12, "head_size": head_size}
        case = attention_case(_PACKED, lengths_around(mean, 8 if toy else TOKENS), **sizes)
        small, tensors = attention_case(_PACKED, [3] if toy else [1, 129, 300], **sizes), on_device(case, device)
        makers = {OURS: functools.partial(_call, case, tensors, None)}
        for tile in LARGE:
            name = f"{tile.queries}x{tile.keys}, {tile.stages} stages"
            makers[name] = functools.partial(_checked_call, small, case, tensors, tile)
        row = race(makers, device)
        yield {"case": f"head size {head_size}, mean length {mean}", **row, "ratio": speedup(row), "target": None}


def _call(case: Case, tensors: list[torch.Tensor], tile: Tile | None) -> Call:
    launch = large_launch(case, tile, gpu_arch() or 90) if tile else None
    return functools.partial(run_plugin, _PACKED, tensors, case.attrs, launch)


def _checked_call(small: Case, case: Case, tensors: list[torch.Tensor], tile: Tile) -> Call:
    results = _call(small, on_device(small, tensors[0].device.type), tile)()
    if found := faults(small, [*map(to_numpy, results)]):
        raise ValueError("; ".join(found))
    return _call(case, tensors, tile)
