"""Optimization profiles: from ranges of batch, sequence and tokens to each input's shapes."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from trtfuse.passes.packing import CU_SEQLENS, MAX_SEQLEN, Packing
from trtfuse.passes.signature import BATCH, SEQ, Axis, Signature
from trtfuse.plugins.errors import Error

# "1:8:32" or (1, 8, 32), or a list of either for several profiles.
Ranges = str | Sequence[int] | Sequence[str | Sequence[int]] | None
Profile = dict[str, list[list[int]]]  # by input: the least, the usual and the largest shape

_MAX_SIZE = 2**31 - 2


class Range(NamedTuple):
    least: int
    usual: int
    most: int


def parse_ranges(name: str, given: Ranges) -> list[Range]:
    if given is None:
        return []
    several = isinstance(given, list | tuple) and all(isinstance(item, str | list | tuple) for item in given)
    return [_parse(name, item) for item in (given if several else [given])]


def _parse(name: str, given: object) -> Range:
    try:
        found = Range(*(map(int, given.split(":")) if isinstance(given, str) else map(operator.index, given)))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise Error(f"{name} must be MIN:OPT:MAX, such as 1:8:32, not {given!r}") from None
    if not 1 <= found.least <= found.usual <= found.most <= _MAX_SIZE:
        raise Error(f"{name} {':'.join(map(str, found))} must have 1 <= MIN <= OPT <= MAX < 2**31")
    return found


class Sizes:
    """The ranges that a user gave."""

    def __init__(self, batch: Ranges, seq: Ranges, tokens: Ranges, varlen: str) -> None:
        self.batch, self.seq = parse_ranges("batch", batch), parse_ranges("seq", seq)
        self.tokens = parse_ranges("tokens", tokens)
        self.longest = max((found.most for found in self.seq), default=0)
        self._count = max(1, len(self.batch), len(self.seq), len(self.tokens))
        if self.tokens and varlen != "packed":
            raise Error("tokens applies only with varlen packed")
        if any(1 < len(ranges) < self._count for ranges in (self.batch, self.seq, self.tokens)):
            raise Error(f"give batch, seq and tokens once for all profiles, or {self._count} times for one each")

    def check(self, signature: Signature) -> None:
        for axis, ranges in ((BATCH, self.batch), (SEQ, self.seq)):
            if ranges and axis not in signature.axes:
                raise Error(
                    f"the model's inputs have no dynamic {axis.kind} axis; leave {axis.kind} out, or export it dynamic"
                )
        if signature.longest and self.longest > signature.longest:
            raise Error(f"seq goes up to {self.longest}, but the model takes at most {signature.longest} positions")

    def profiles(self, signature: Signature, packing: Packing | None) -> list[Profile]:
        cap = signature.longest or 512
        batches, seqs = self.batch or [Range(1, 8, 32)], self.seq or [Range(1, min(128, cap), min(512, cap))]
        profiles = []
        for index in range(self._count):
            batch, seq = batches[index % len(batches)], seqs[index % len(seqs)]
            tokens = self.tokens[index % len(self.tokens)] if self.tokens else Range(*map(operator.mul, batch, seq))
            sizes = [{axis: b if axis.kind == "batch" else s for axis in signature.axes} for b, s in zip(batch, seq)]
            profile = {spec.name: [list(spec.shape(size)) for size in sizes] for spec in signature.inputs}
            if packing:
                profile.pop(packing.dropped or "", None)
                for spec in signature.inputs:
                    if spec.name in packing.orders:
                        rest = [dim for dim in spec.dims if not isinstance(dim, Axis)]
                        profile[spec.name] = [[count, *rest] for count in tokens]
                profile |= {CU_SEQLENS: [[size + 1] for size in batch], MAX_SEQLEN: [[size] for size in seq]}
            profiles.append(profile)
        return profiles


def covers(profile: Profile, shapes: dict[str, tuple[int, ...]]) -> bool:
    return all(
        len(shapes[name]) == len(least) and all(a <= size <= b for a, size, b in zip(least, shapes[name], most))
        for name, (least, _, most) in profile.items()
    )
