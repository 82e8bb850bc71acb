"""The sizes that a proof about shapes has to cover."""

import functools
from collections.abc import Callable, Iterable, Mapping

from .polynomial import Symbol
from .rules import Requirement
from .sizes import Prover, Range, Size, thresholds


class Limits:
    """Proves facts about sizes, with as little as will do.

    First it allows any size. Next it leaves out those at which the graph cannot run: a table of 512 positions that is
    cut to `seq` rows and added to `seq` tokens shows that `seq <= 512`. Last it takes the longest lengths that the
    result is made for, and calls `on_use`, since the result must then refuse longer ones.
    """

    def __init__(
        self,
        requirements: Callable[[], Iterable[Requirement]],
        longest: Mapping[Symbol, int],
        on_use: Callable[[], None],
    ) -> None:
        self._requirements, self._longest, self._on_use = requirements, longest, on_use
        self._any_size = Prover({})
        self._running: Prover | None = None

    def adopt(self, original: "Limits") -> None:
        """Take over what is known of the graph that this one is a copy of. The nodes that showed it may be gone."""
        self._running = original._running

    def is_never_negative(self, size: Size) -> bool:
        if self._any_size.is_never_negative(size):
            return True
        if self._any_size.is_never_negative(-size - 1):
            return False
        if self._where_it_runs.is_never_negative(size):
            return True
        if self._within_limits.is_never_negative(size):
            self._on_use()
            return True
        return False

    @property
    def _where_it_runs(self) -> Prover:
        if self._running is None:
            self._running = Prover(self._ranges_that_run())
        return self._running

    def _ranges_that_run(self) -> dict[Symbol, Range]:
        ranges: dict[Symbol, Range] = {}
        for requirement in dict.fromkeys(self._requirements()):
            for axis, at in thresholds(requirement.a - requirement.b):
                least, most = ranges.get(axis, Range())
                if _fails(requirement, Prover({axis: Range(least=at + 1)})):
                    most = min(most, at)
                if at > 1 and _fails(requirement, Prover({axis: Range(most=at - 1)})):
                    least = max(least, at)
                ranges[axis] = Range(least, most)
        return ranges

    @functools.cached_property
    def _within_limits(self) -> Prover:
        ranges = dict(self._where_it_runs.ranges)
        for axis, longest in self._longest.items():
            least, most = ranges.get(axis, Range())
            ranges[axis] = Range(least, min(most, longest))
        return Prover(ranges)


def _fails(requirement: Requirement, prover: Prover) -> bool:
    def differ(a: Size, b: Size) -> bool:
        return prover.is_never_negative(a - b - 1) or prover.is_never_negative(b - a - 1)

    a, b, broadcasts = requirement
    return differ(a, b) and (not broadcasts or (differ(a, 1) and differ(b, 1)))
