"""How a pass declines a rewrite, and how that is reported."""

from dataclasses import dataclass

_COST = "change the model there if you can; until then it runs unfused, with more kernels and more memory traffic"


class Declined(Exception):
    """A rewrite does not apply. A pass raises this before it edits anything.

    `cause` says why, and `advice` what the user can do about it, if anything.
    """

    def __init__(self, cause: str, advice: str | None = None) -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        self.cause, self.advice = cause, advice


class NothingToFuse(Declined):
    """A node only looked like the start of a fusion, as a norm with no residual does. That is no miss."""


@dataclass(frozen=True)
class Missed:
    """A candidate for fusion that stayed as it was."""

    family: str  # that it would have been counted under
    node: str  # its name in the source
    reason: str  # one line: the cause, followed by the advice if there is something to do
    cause: str
    advice: str

    @classmethod
    def of(cls, family: str, node: str, declined: Declined) -> "Missed":
        return cls(family, node, str(declined), declined.cause, declined.advice or _COST)

    def __str__(self) -> str:
        return f"{self.family} missed at node {self.node!r}: {self.reason}"


@dataclass(frozen=True)
class ExplicitBias:
    """An attention block that fused, but reads its mask as a [batch, heads, seq, seq] tensor."""

    node: str  # its softmax's name in the source
    cause: str


@dataclass(frozen=True)
class PaddedAgain:
    """A node in a layer for which packed rows are laid out as [batch, seq, ...] again."""

    node: str  # its name in the source
    cause: str
