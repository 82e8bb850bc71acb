"""Every fused op, by op type. A module in this folder adds its ops by listing them in `VARIANTS`."""

import importlib
import pkgutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from trtfuse.errors import Error

from .base import DOMAIN, FusedOp

# Reports list these even at a count of 0. Any other family is listed only where it occurs, so that a new op does not
# change the reports and counts files of models that lack it.
ALWAYS_COUNTED = ("FusedAttention", "EmbedNorm", "SkipNorm", "FullyConnected")


def _discover() -> dict[str, FusedOp]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.name != "catalog"]
    modules = [importlib.import_module(f".{name}", __package__) for name in names]
    return {op.op_type: op for module in modules for op in getattr(module, "VARIANTS", ())}


OPS = _discover()
FAMILIES = tuple(dict.fromkeys([*ALWAYS_COUNTED, *(op.family for op in OPS.values())]))


def fused_op(domain: str | None, op_type: str) -> FusedOp | None:
    """The op that a node calls, or None if the node is not one of ours."""
    if domain != DOMAIN:
        return None
    if op_type not in OPS:
        raise Error(f"the model uses {DOMAIN}::{op_type}, which this version of trtfuse does not have; upgrade it")
    return OPS[op_type]


def count_families(ops: Iterable[FusedOp]) -> dict[str, int]:
    counts = Counter(op.family for op in ops)
    return {family: counts[family] for family in FAMILIES if counts[family] or family in ALWAYS_COUNTED}
