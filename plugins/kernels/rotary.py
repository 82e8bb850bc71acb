"""Rotary. A program takes GROUP heads of ROWS tokens, and loads those tokens' angles once.

A head is held as three tiles, so that every load is contiguous: the two halves that turn, and the rest.
"""

import triton
import triton.language as tl


@triton.jit
def rotary(
    q: tl.tensor, k: tl.tensor, cos: tl.tensor, sin: tl.tensor, gamma: tl.tensor, beta: tl.tensor, rows: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, HALF: tl.constexpr, EPSILON: tl.constexpr,
    Q_OFFSET: tl.constexpr, K_OFFSET: tl.constexpr, Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, BLOCK_HALF: tl.constexpr, BLOCK_REST: tl.constexpr,
) -> None:  # fmt: skip
    REST: tl.constexpr = HEAD_SIZE - 2 * HALF
    # Only the pointers move by 64 bits. The offsets within a program's rows fit in 32, which saves registers.
    first_row, row = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None]
    q, k, out = q + first_row * Q_WIDTH, k + first_row * K_WIDTH, out + first_row * (HEADS + KV_HEADS) * HEAD_SIZE
    cos, sin = cos + first_row * (2 * HALF), sin + first_row * (2 * HALF)
    in_rows = row < rows - tl.program_id(0) * ROWS
    column, later = tl.arange(0, BLOCK_HALF)[None, :], 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
    in_half, in_rest = in_rows & (column < HALF), in_rows & (later < HEAD_SIZE)
    angle = row * (2 * HALF) + column
    cos_low, cos_high = tl.load(cos + angle, in_half, other=0.0), tl.load(cos + angle + HALF, in_half, other=0.0)
    sin_low, sin_high = tl.load(sin + angle, in_half, other=0.0), tl.load(sin + angle + HALF, in_half, other=0.0)

    for member in tl.static_range(GROUP):
        head = tl.program_id(1) * GROUP + member
        if head < HEADS:  # a `tl.where` would hide the pointers' alignment, and make the loads narrow
            x = q + row * Q_WIDTH + (Q_OFFSET + head * HEAD_SIZE)
        else:
            x = k + row * K_WIDTH + (K_OFFSET + (head - HEADS) * HEAD_SIZE)
        low = tl.load(x + column, in_half, other=0.0).to(tl.float32)
        high = tl.load(x + HALF + column, in_half, other=0.0).to(tl.float32)
        rest = tl.zeros((ROWS, BLOCK_REST), tl.float32)
        if REST > 0:
            rest = tl.load(x + later, in_rest, other=0.0).to(tl.float32)

        if beta is not None:
            mean = (tl.sum(low + high, 1) + tl.sum(rest, 1))[:, None] * (1 / HEAD_SIZE)
            low, high = tl.where(in_half, low - mean, 0.0), tl.where(in_half, high - mean, 0.0)
            rest = tl.where(in_rest, rest - mean, 0.0)
        if gamma is not None:
            squares = tl.sum(low * low + high * high, 1)
            if REST > 0:
                squares += tl.sum(rest * rest, 1)
            to_unit = tl.rsqrt(squares * (1 / HEAD_SIZE) + EPSILON)[:, None]
            start = head * HEAD_SIZE
            low = _scale_and_shift(low * to_unit, gamma, beta, start + column, column < HALF)
            high = _scale_and_shift(high * to_unit, gamma, beta, start + HALF + column, column < HALF)
            if REST > 0:
                rest = _scale_and_shift(rest * to_unit, gamma, beta, start + later, later < HEAD_SIZE)

        y = out + (row * (HEADS + KV_HEADS) + head) * HEAD_SIZE
        tl.store(y + column, low * cos_low + high * sin_low, in_half)
        tl.store(y + HALF + column, high * cos_high + low * sin_high, in_half)
        if REST > 0:
            tl.store(y + later, rest, in_rest)


@triton.jit
def _scale_and_shift(
    unit: tl.tensor, gamma: tl.tensor, beta: tl.tensor, places: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    normed = unit * tl.load(gamma + places, inside, other=0.0).to(tl.float32)
    if beta is not None:
        normed += tl.load(beta + places, inside, other=0.0).to(tl.float32)
    return normed
