"""The Triton kernels. Each takes its op's inputs, then int32 scalars, then its outputs, which is TensorRT's order.

A pointer that a variant lacks is None, and compiles away with the code that reads it.
"""

from .attention import attention
from .norms import embed_norm, skip_norm

KERNELS = {"attention": attention, "embed_norm": embed_norm, "skip_norm": skip_norm}
