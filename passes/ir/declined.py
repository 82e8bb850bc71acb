"""How a pass says no."""

from dataclasses import dataclass

_NOTHING_TO_DO = "nothing is needed: it stays as it is, and TensorRT runs it with its own kernels"


class Declined(Exception):
    """Raised by a guard, before any edit. Its text is the cause and, after "; ", what a user can do about it."""


@dataclass(frozen=True)
class Missed:
    """A candidate for fusion that stayed as it was."""

    family: str
    node: str
    reason: str

    @property
    def cause(self) -> str:
        return self.reason.rpartition("; ")[0] or self.reason

    @property
    def advice(self) -> str:
        return self.reason.rpartition("; ")[2] if "; " in self.reason else _NOTHING_TO_DO

    def __str__(self) -> str:
        return f"{self.family} missed at node {self.node!r}: {self.reason}"
