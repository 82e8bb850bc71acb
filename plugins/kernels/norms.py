"""SkipNorm and EmbedNorm. A program holds ROWS whole rows in registers, so each element is read and written once."""

import triton
import triton.language as tl


@triton.jit
def skip_norm(
    x: tl.tensor, residual: tl.tensor, gamma: tl.tensor, beta: tl.tensor, rows: tl.tensor, out: tl.tensor,
    total: tl.tensor,
    HIDDEN: tl.constexpr, EPSILON: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _tile(ROWS, BLOCK)
    places, inside = row * HIDDEN + column, (row < rows) & (column < HIDDEN)
    wide = tl.load(x + places, inside, other=0.0).to(tl.float32)
    wide += tl.load(residual + places, inside, other=0.0).to(tl.float32)
    _normalize(wide, gamma, beta, out, total, places, inside, HIDDEN, EPSILON)


@triton.jit
def embed_norm(
    ids: tl.tuple, table: tl.tuple, gamma: tl.tensor, beta: tl.tensor, rows: tl.tensor, out: tl.tensor,
    total: tl.tensor,
    HEIGHTS: tl.constexpr, HIDDEN: tl.constexpr, EPSILON: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _tile(ROWS, BLOCK)
    wide = tl.zeros((ROWS, BLOCK), tl.float32)
    for i in tl.static_range(len(ids)):
        index = tl.load(ids[i] + row, row < rows, other=0).to(tl.int64)
        index = tl.where(index < 0, index + HEIGHTS[i], index)
        valid = (index >= 0) & (index < HEIGHTS[i]) & (column < HIDDEN)
        wide += tl.load(table[i] + index * HIDDEN + column, valid, other=0.0).to(tl.float32)
    _normalize(wide, gamma, beta, out, total, row * HIDDEN + column, (row < rows) & (column < HIDDEN), HIDDEN, EPSILON)


@triton.jit
def _tile(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]


@triton.jit
def _normalize(
    wide: tl.tensor, gamma: tl.tensor, beta: tl.tensor, out: tl.tensor, total: tl.tensor, places: tl.tensor,
    inside: tl.tensor,
    HIDDEN: tl.constexpr, EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    """LayerNorm of the fp32 sum `wide`, which is 0 past HIDDEN. Without `beta` it is RMSNorm."""
    column = tl.arange(0, wide.shape[1])[None, :]
    scale = tl.load(gamma + column, column < HIDDEN, other=0.0).to(tl.float32)  # loaded early, to hide its latency
    if total is not None:
        tl.store(total + places, wide, inside)
    if beta is not None:
        shift = tl.load(beta + column, column < HIDDEN, other=0.0).to(tl.float32)
        wide = tl.where(column < HIDDEN, wide - tl.sum(wide, 1)[:, None] * (1 / HIDDEN), 0.0)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1) * (1 / HIDDEN) + EPSILON)[:, None] * scale
    if beta is not None:
        normed += shift
    tl.store(out + places, normed, inside)
