"""How a pass says no."""

from dataclasses import dataclass


class Declined(Exception):
    """Raised by a guard, before any edit, with a reason that a user can act on."""


@dataclass(frozen=True)
class Missed:
    """A candidate for fusion that stayed as it was."""

    family: str
    node: str
    reason: str
