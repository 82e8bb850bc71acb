"""After half precision has failed verification, find a small set of nodes whose staying in fp32 makes it pass."""

import logging
from collections import deque
from collections.abc import Callable, Sequence

logger = logging.getLogger(__name__)

Names = tuple[str, ...]
_MAX_TRIES = 24


def fewest_that_pass(
    names: Sequence[str], passes: Callable[[Names], bool], *, tries: int = _MAX_TRIES, few_enough: int = 0
) -> Names | None:
    """Start with all nodes in fp32, and release runs of them, halving each run that cannot go.

    It takes about `2 * log2(len(names))` tries for each node that has to stay. None if even all of them do not pass.
    """
    kept = tuple(names)
    if not kept or not passes(kept):
        return None
    runs = deque(_halves(kept))
    for _ in range(tries):
        if not runs or len(kept) <= few_enough:
            break
        run = runs.popleft()
        rest = tuple(name for name in kept if name not in run)
        if rest and passes(rest):
            kept = rest
        else:
            runs.extend(_halves(run))
        logger.info("%d nodes are still kept in fp32", len(kept))
    return kept


def _halves(run: Names) -> list[Names]:
    return [run[: len(run) // 2], run[len(run) // 2 :]] if len(run) > 1 else []
