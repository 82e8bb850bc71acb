"""Fit a request to an engine's profiles: split it where it is too large, and round each part up to a bucket."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtfuse.interface import TOKENS, Interface, Size, Tensor
from trtfuse.passes.packing import CU_SEQLENS, MAX_SEQLEN
from trtfuse.plugins.errors import Error
from trtfuse.profiles import Range
from trtfuse.runtimes.requests import Request

Axes = Mapping[str, Range]
_STEPS = {TOKENS: 8, "batch": 4, "seq": 4}  # buckets from one power of two to the next
_FINEST = {TOKENS: 16, "batch": 1, "seq": 16}


@dataclass(frozen=True)
class Part:
    """Some consecutive sequences of a request."""

    starts: dict[str, int]  # along "batch" and "tokens"
    sizes: dict[str, int]
    rounded: dict[str, int]
    profile: int

    def feed(self, request: Request) -> dict[str, np.ndarray]:
        interface, feed = request.interface, {}
        fills = {padding.input: padding.fill for padding in interface.paddings}
        for spec in interface.inputs:
            if interface.packing and spec.name == MAX_SEQLEN:
                feed[spec.name] = np.zeros(self.rounded["seq"], np.int32)
            elif interface.packing and spec.name == CU_SEQLENS:  # more sequences are empty ones
                own = request.feed[CU_SEQLENS][self.starts["batch"] :][: self.sizes["batch"] + 1]
                feed[spec.name] = np.pad(own - own[0], (0, self.rounded["batch"] - self.sizes["batch"]), "edge")
            else:
                value = request.feed[spec.name]
                value = value[self._window(spec, self.starts)] if spec.shape else value
                for index, axis in enumerate(spec.shape or ()):
                    if isinstance(axis, str) and (spare := self.rounded[axis] - self.sizes[axis]):
                        widths = [(0, spare * (other == index)) for other in range(value.ndim)]
                        if axis == "batch":  # a row of nothing but padding may make NaN
                            value = np.pad(value, widths, "edge")
                        else:
                            value = np.pad(value, widths, constant_values=fills.get(spec.name, 0))
                feed[spec.name] = np.asarray(value, order="C")
        return feed

    def trim(self, output: Tensor, value: np.ndarray) -> np.ndarray:
        return value if self.rounded == self.sizes or not output.shape else value[self._window(output, {})]

    def _window(self, spec: Tensor, starts: Mapping[str, int]) -> tuple[slice, ...]:
        axes = [size if isinstance(size, str) and size in self.sizes else None for size in spec.shape or ()]
        return tuple(slice(starts.get(a, 0), starts.get(a, 0) + self.sizes[a]) if a else slice(None) for a in axes)


def bucket(axis: str, size: int) -> int:
    step = max(_FINEST[axis], (1 << max(0, size.bit_length() - 1)) // _STEPS[axis])
    return max(1, -(-size // step)) * step


def plan(request: Request, profiles: Sequence[Axes], free: set[str], replays: bool) -> list[Part]:
    interface = request.interface
    limits = profiles or [{axis: Range(1, 1, 2**31 - 2) for axis in request.sizes}]
    if interface.longest:
        limits = [
            {a: r._replace(most=min(r.most, interface.longest)) if a == "seq" else r for a, r in p.items()}
            for p in limits
        ]
    whole = _fitted(dict.fromkeys(("batch", TOKENS), 0), request.sizes, limits, free, replays)
    if whole:
        return [whole]
    if "batch" not in free:
        raise _outside(request, request.sizes, limits)
    return list(_split(request, limits, free, replays))


def free_axes_of(interface: Interface) -> set[str]:
    """Those along which inputs can be cut or padded, and outputs put together again."""
    axes = {"batch", "seq", TOKENS} if interface.packing else set(interface.free_axes)
    for output in interface.outputs:
        sizes: list[Size] = [None] if output.shape is None else output.shape
        if None in sizes or any(isinstance(size, str) and not size.isalpha() for size in sizes):
            return set()
        if sizes.count("batch") + sizes.count(TOKENS) != 1:
            axes.discard("batch")
    return axes


def _fitted(
    starts: dict[str, int], sizes: dict[str, int], limits: Sequence[Axes], free: set[str], replays: bool
) -> Part | None:
    """In the profile whose usual sizes are nearest."""

    def fits(axes: Axes) -> bool:
        return all(
            size <= axes[axis].most and (axis in free or size >= axes[axis].least) for axis, size in sizes.items()
        )

    def distance(index: int) -> float:
        return sum(abs(math.log(limits[index][axis].usual / max(1, size))) for axis, size in sizes.items())

    index = min((index for index, axes in enumerate(limits) if fits(axes)), key=distance, default=None)
    if index is None:
        return None
    rounded = dict(sizes)
    for axis in free & set(sizes):
        least, _, most = limits[index][axis]
        rounded[axis] = min(most, max(least, bucket(axis, sizes[axis]) if replays else sizes[axis]))
    return Part(starts, sizes, rounded, index)


def _split(request: Request, limits: Sequence[Axes], free: set[str], replays: bool) -> Iterator[Part]:
    """Each part takes as many sequences as some profile holds. Order is kept, so outputs can be written in place."""
    cu = request.feed[CU_SEQLENS].tolist() if request.interface.packing else None
    start = 0
    while start < request.sizes["batch"]:
        part, sizes = None, request.sizes | ({"seq": 1} if cu else {})
        for stop in range(start + 1, request.sizes["batch"] + 1):
            sizes = sizes | {"batch": stop - start}
            if cu:
                sizes |= {TOKENS: cu[stop] - cu[start], "seq": max(sizes["seq"], cu[stop] - cu[stop - 1])}
            if not (larger := _fitted({"batch": start, TOKENS: cu[start] if cu else 0}, sizes, limits, free, replays)):
                break
            part = larger
        if part is None:
            raise _outside(request, sizes, limits)
        yield part
        start += part.sizes["batch"]


def _outside(request: Request, sizes: Mapping[str, int], limits: Sequence[Axes]) -> Error:
    def misses(axis: str) -> int:
        return sum(not axes[axis].least <= sizes[axis] <= axes[axis].most for axes in limits)

    axis = max(sizes, key=lambda axis: (all(sizes[axis] > axes[axis].most for axes in limits), misses(axis)))
    inputs = request.interface.inputs
    name = next(
        (spec.name for spec in inputs if axis in (spec.shape or ()) and spec.name != MAX_SEQLEN), inputs[0].name
    )
    allowed = " or ".join(dict.fromkeys(f"{axes[axis].least} to {axes[axis].most}" for axes in limits))
    fault = (
        f"input {name!r} has {axis} {sizes[axis]}, which fits no profile of the engine: the allowed range is {allowed}"
    )
    return Error(f"{fault}; build it with a wider --{axis.rstrip('0123456789')}")
