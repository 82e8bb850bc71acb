"""Write the table of attention tiles: the fastest on the GPU at hand or, with --untimed, the first that fits."""

import argparse
import functools
import itertools
import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tests.support.kernel_cases import attention_case, faults
from tests.support.ptxas import resources
from trtfuse.errors import Unsupported
from trtfuse.files import write_bytes
from trtfuse.plugins.launch.gpu import gpu_arch
from trtfuse.plugins.launch.ptx import compile_kernel
from trtfuse.plugins.ops import tiles
from trtfuse.plugins.ops.attention import VARIANTS, FusedAttention
from trtfuse.plugins.ops.tiles import Key, Tile

# In the order to prefer them when none is timed. 64 queries fill one warpgroup's product, and waste little on the
# short sequences that services see.
_HALF = [(64, 64, 4, 2), (64, 32, 4, 2), (64, 64, 4, 1), (64, 32, 4, 1), (64, 32, 4, 3), (64, 16, 4, 2)]
_HALF += [(128, 64, 8, 2), (128, 32, 4, 2), (32, 32, 2, 2), (32, 32, 4, 1), (16, 16, 4, 1)]
_FP32 = [(32, 32, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1)]


def candidates(key: Key) -> list[Tile]:
    """With 168 registers a thread, three blocks of four warps fit on a multiprocessor. With more, two do."""
    limits = (168, 255) if key.half and key.head_size <= 64 and not key.biased else (255,)
    return [Tile(*sizes, registers) for sizes in (_HALF if key.half else _FP32) for registers in limits]


def fits(key: Key, tile: Tile) -> bool:
    """Whether every variant fits in shared memory and, in half precision, spills no register."""
    ops = [op for op in reversed(VARIANTS) if bool(op.bias) == key.biased and type(op) is FusedAttention]
    kinds = (("float16", -1), ("bfloat16", 200)) if key.half else (("float32", -1),)
    for (dtype, window), op in itertools.product(kinds, ops):
        case = attention_case(op, [1], dtype, 12, key.head_size, before=window, after=window)
        launch = op.launch(case.operands, case.attrs, key.arch, tile)
        try:
            kernel = compile_kernel(op, case.operands, case.attrs, launch, key.arch)
        except Unsupported:
            return False
        if kernel.stages < tile.stages or (key.half and resources(kernel).spilled_bytes):
            return False
    return True


def slowness(key: Key, fitting: list[Tile], device: str, toy: bool) -> dict[Tile, float | None]:
    """The geometric mean of each right candidate's times at mean lengths 64, 256 and 512. None if untimed."""
    from benchmarks.gpu.correctness import on_device
    from benchmarks.gpu.kernels import TOKENS, lengths_around
    from benchmarks.gpu.race import race
    from trtfuse.runtime.backends.kernels_torch import run_plugin
    from trtfuse.runtime.backends.torch_ops import to_numpy

    op, dtype = FusedAttention("Packed", "Relative" if key.biased else ""), "float16" if key.half else "float32"

    def call(case: Any, tensors: Any, tile: Tile) -> Any:
        return functools.partial(
            run_plugin, op, tensors, case.attrs, op.launch(case.operands, case.attrs, key.arch, tile)
        )

    def case_of(lengths: list[int]) -> Any:
        return attention_case(op, lengths, dtype, 2 if toy else 12, key.head_size)

    small = case_of([3, 70] if toy else [1, 65, 200])
    right = [
        tile for tile in fitting if not faults(small, [*map(to_numpy, call(small, on_device(small, device), tile)())])
    ]
    times: dict[Tile, list[float | None]] = {tile: [] for tile in right}
    for mean in (4,) if toy else (64, 256, 512):
        case = case_of(lengths_around(mean, 8 if toy else TOKENS))
        makers = {str(tile): functools.partial(call, case, on_device(case, device), tile) for tile in right}
        found = race(makers, device)["microseconds"]
        for tile in right:
            times[tile].append(found.get(str(tile)))
    return {tile: math.prod(filter(None, own)) ** (1 / len(own)) if all(own) else None for tile, own in times.items()}


def write_rows(path: Path, new: dict[Key, tuple[Tile, str | None]]) -> None:
    rows = tiles.read_rows(path) if path.exists() else {}
    rows |= {key: {**key._asdict(), "tile": list(tile), "measured": gpu} for key, (tile, gpu) in new.items()}
    write_bytes(path, ("[\n" + ",\n".join(json.dumps(rows[key]) for key in sorted(rows)) + "\n]\n").encode())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.tune", description=__doc__)
    parser.add_argument("--output", type=Path, default=tiles.TABLE)
    parser.add_argument("--untimed", type=int, nargs="+", metavar="ARCH", help="such as 80 90; needs no GPU")
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[64, 32, 128, 256], choices=[32, 64, 128, 256])
    args = parser.parse_args(arguments)
    archs = args.untimed or [gpu_arch() or parser.error("there is no GPU to time on; --untimed needs none")]
    for arch, half, biased, head_size in itertools.product(archs, (True, False), (False, True), args.head_sizes):
        key, gpu = Key(arch, half, head_size, biased), None
        if args.untimed or not half:  # fp32 is for checking results, and is not worth GPU minutes
            tile = next(tile for tile in candidates(key) if fits(key, tile))
        else:
            import torch

            with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
                verdicts = list(pool.map(functools.partial(fits, key), candidates(key)))
            times = slowness(key, list(itertools.compress(candidates(key), verdicts)), "cuda", toy=False)
            tile, gpu = min((time, tile) for tile, time in times.items() if time)[1], torch.cuda.get_device_name()
        print(key, tile, flush=True)
        write_rows(args.output, {key: (tile, gpu)})


if __name__ == "__main__":
    main()
