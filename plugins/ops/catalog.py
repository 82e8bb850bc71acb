"""Every fused op, by op type."""

from trtfuse.errors import Error

from . import attention, embed_norm, fully_connected, skip_norm
from .base import DOMAIN, FusedOp

OPS: dict[str, FusedOp] = {
    op.op_type: op for module in (attention, embed_norm, skip_norm, fully_connected) for op in module.VARIANTS
}
FAMILIES = tuple(dict.fromkeys(op.family for op in OPS.values()))


def fused_op(domain: str | None, op_type: str) -> FusedOp | None:
    """The op that a node calls, or None if the node is not one of ours."""
    if domain != DOMAIN:
        return None
    if op_type not in OPS:
        raise Error(f"the model uses {DOMAIN}::{op_type}, which this version of trtfuse does not have; upgrade it")
    return OPS[op_type]
