"""Fit a request to an engine's profiles: split it where it is too large, and round each part up to a bucket."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtfuse.passes.ir.packing import CU_SEQLENS, MAX_SEQLEN

from ..errors import InvalidInput
from ..formats.interface import TOKENS, Interface, TensorSpec
from ..formats.profiles import Profile, Range, axis_ranges, free_axes_of
from .request import Request

Axes = Mapping[str, Range]
Rounding = Callable[[str, int], int]  # from an axis and a size to its bucket
_LONG = 512  # beyond this length, attention is too much of a call's work to be rounded coarsely


class Part(NamedTuple):
    """Some consecutive sequences of a request."""

    starts: dict[str, int]  # along "batch" and "tokens"
    sizes: dict[str, int]
    rounded: dict[str, int]
    profile: int

    def feed(self, request: Request) -> dict[str, np.ndarray]:
        interface, feed = request.interface, {}
        is_split = self.sizes != request.sizes
        for spec in interface.inputs:
            if interface.packing and spec.name == MAX_SEQLEN:
                feed[spec.name] = np.zeros(self.rounded["seq"], np.int32)
            elif interface.packing and spec.name == CU_SEQLENS:
                feed[spec.name] = self._cu_seqlens(request.feed[CU_SEQLENS])
            else:
                value = request.feed[spec.name]
                if is_split and spec.shape:
                    value = value[self._window(spec, self.starts)]
                feed[spec.name] = np.asarray(self._rounded_up(spec, value, interface), order="C")
        return feed

    def trim(self, output: TensorSpec, value: np.ndarray) -> np.ndarray:
        return value if self.rounded == self.sizes or not output.shape else value[self._window(output, {})]

    def _cu_seqlens(self, whole: np.ndarray) -> np.ndarray:
        first, count = self.starts["batch"], self.sizes["batch"]
        own = whole[first : first + count + 1] - whole[first] if first else whole[: count + 1]
        if self.rounded["batch"] == count:
            return own
        return _extended(own, 0, self.rounded["batch"] + 1, own[-1])  # the further sequences are empty

    def _rounded_up(self, spec: TensorSpec, value: np.ndarray, interface: Interface) -> np.ndarray:
        for index, axis in enumerate(spec.shape or ()):
            if isinstance(axis, str) and self.rounded[axis] > self.sizes[axis]:
                if axis == "batch":  # the last row again, since a row of nothing but padding may make NaN
                    fill: Any = value.take([-1], index)
                else:
                    fill = next((padding.fill for padding in interface.paddings if padding.input == spec.name), 0)
                value = _extended(value, index, self.rounded[axis], fill)
        return value

    def _window(self, spec: TensorSpec, starts: Mapping[str, int]) -> tuple[slice, ...]:
        window = []
        for axis in spec.shape or ():
            if isinstance(axis, str) and axis in self.sizes:
                window.append(slice(starts.get(axis, 0), starts.get(axis, 0) + self.sizes[axis]))
            else:
                window.append(slice(None))
        return tuple(window)


def _extended(value: np.ndarray, axis: int, size: int, fill: Any) -> np.ndarray:
    """Pad an axis up to `size`. `np.pad` would take longer than all the rest of a small call."""
    result = np.empty((*value.shape[:axis], size, *value.shape[axis + 1 :]), value.dtype)
    before = (slice(None),) * axis
    result[*before, : value.shape[axis]] = value
    result[*before, value.shape[axis] :] = fill
    return result


def _in_steps(size: int, steps: int, finest: int) -> int:
    """Round up, with this many buckets from one power of two to the next, and none narrower than `finest`."""
    step = max(finest, (1 << max(0, size.bit_length() - 1)) // steps)
    return max(1, -(-size // step)) * step


def _padded_bucket(axis: str, size: int) -> int:
    """Every layer works on the padding, so the steps are small."""
    return _in_steps(size, 4, finest=1 if axis == "batch" else 16)


def _padded_again_bucket(axis: str, size: int) -> int:
    """For packed rows that attention pads again. Small steps on three axes would leave few shapes that recur."""
    if axis == TOKENS:
        return _in_steps(size, 4, finest=64)
    if axis == "batch":
        return _in_steps(size, 1, finest=1)
    return _in_steps(size, 1 if size <= _LONG else 4, finest=16)


def _packed_bucket(axis: str, size: int) -> int:
    """Every layer reads packed rows, so more sequences or a larger `max_seqlen` cost almost nothing."""
    if axis == TOKENS:
        return _in_steps(size, 8, finest=64)
    bucket = 1 if axis == "batch" else 128
    while bucket < size:
        bucket *= 4
    return bucket


def _rounding_for(interface: Interface) -> Rounding:
    if interface.packing is None:
        return _padded_bucket
    return _padded_again_bucket if interface.pads_again else _packed_bucket


class Planner:
    def __init__(self, interface: Interface, profiles: Sequence[Profile]) -> None:
        self._interface, self._free = interface, free_axes_of(interface)
        self._bucket = functools.lru_cache(maxsize=4096)(_rounding_for(interface))
        self._limits = [self._within_longest(axis_ranges(profile, interface)) for profile in profiles]

    def split_request(self, request: Request, rounds: bool) -> list[Part]:
        """With `rounds`, sizes go up to their buckets. Otherwise they only go up to the profile's MIN."""
        limits = self._limits or [self._within_longest(dict.fromkeys(request.sizes, Range(1, 1, 2**31 - 2)))]
        if whole := self._fitted({"batch": 0, TOKENS: 0}, request.sizes, limits, rounds):
            return [whole]
        if "batch" not in self._free:
            raise _outside(request, request.sizes, limits)
        return list(self._split(request, limits, rounds))

    def _within_longest(self, axes: dict[str, Range]) -> Axes:
        if "seq" in axes and self._interface.longest:
            axes["seq"] = axes["seq"]._replace(most=min(axes["seq"].most, self._interface.longest))
        return axes

    def _fitted(
        self, starts: dict[str, int], sizes: dict[str, int], limits: Sequence[Axes], rounds: bool
    ) -> Part | None:
        """The part, in the fitting profile whose OPT sizes are nearest, or None if no profile fits."""
        fitting = [index for index, axes in enumerate(limits) if self._fits(sizes, axes)]
        if not fitting:
            return None
        index = fitting[0] if len(fitting) == 1 else min(fitting, key=lambda index: _distance(sizes, limits[index]))
        rounded = dict(sizes)
        for axis, size in sizes.items():
            if axis in self._free:
                least, _, most = limits[index][axis]
                rounded[axis] = min(most, max(least, self._bucket(axis, size) if rounds else size))
        return Part(starts, sizes, rounded, index)

    def _fits(self, sizes: Mapping[str, int], axes: Axes) -> bool:
        for axis, size in sizes.items():
            if size > axes[axis].most or (size < axes[axis].least and axis not in self._free):
                return False
        return True

    def _split(self, request: Request, limits: Sequence[Axes], rounds: bool) -> Iterator[Part]:
        """Each part takes as many sequences as some profile holds. Order is kept, so outputs are written in place."""
        cu = request.feed[CU_SEQLENS].tolist() if request.interface.packing else None
        start = 0
        while start < request.sizes["batch"]:
            taken, sizes = None, request.sizes | ({"seq": 1} if cu else {})
            starts = {"batch": start, TOKENS: cu[start] if cu else 0}
            for stop in range(start + 1, request.sizes["batch"] + 1):
                sizes = sizes | {"batch": stop - start}
                if cu:
                    sizes |= {TOKENS: cu[stop] - cu[start], "seq": max(sizes["seq"], cu[stop] - cu[stop - 1])}
                if not any(self._fits(sizes, axes) for axes in limits):
                    break
                taken = sizes
            if taken is None or (part := self._fitted(starts, taken, limits, rounds)) is None:
                raise _outside(request, sizes, limits)
            yield part
            start += part.sizes["batch"]


def _distance(sizes: Mapping[str, int], axes: Axes) -> float:
    return sum(abs(math.log(axes[axis].usual / max(1, size))) for axis, size in sizes.items())


def _outside(request: Request, sizes: Mapping[str, int], limits: Sequence[Axes]) -> InvalidInput:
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
    return InvalidInput(f"{fault}; build it with a wider --{axis if axis.isalpha() else 'maxShapes'}")
