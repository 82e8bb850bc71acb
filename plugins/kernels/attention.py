"""Attention with an online softmax. One program takes BLOCK_M queries of one head of one sequence.

Its keys are cut into tiles from the first that any of its queries sees to the last. Inner tiles, which all of its
queries see whole, take a loop without masks. The others take a second loop, which skips any that is all padding.
"""

import triton
import triton.language as tl

from ..ops import attention as spec

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST_BIAS = tl.constexpr(spec.LOWEST_BIAS)
_SCAN = tl.constexpr(512)
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor, cu_seqlens: tl.tensor, max_seqlen: tl.tensor,
    relative: tl.tensor, bias: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, bias_batch: tl.tensor, bias_heads: tl.tensor, bias_queries: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, SCALE: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    KV_HEADS: tl.constexpr, SOFTCAP: tl.constexpr,
    Q_OFFSET: tl.constexpr, K_OFFSET: tl.constexpr, V_OFFSET: tl.constexpr,
    Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    REACH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    start, head, sequence = tl.program_id(0) * BLOCK_M, tl.program_id(1), tl.program_id(2)
    out += head * HEAD_SIZE
    if cu_seqlens is not None:
        # Clamped to the rows there are, so that no content of cu_seqlens reaches outside a tensor.
        row = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), queries)
        if sequence == tl.num_programs(2) - 1:
            zeros = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
            for spare in range(row + start, queries, tl.num_programs(0) * BLOCK_M):
                first = out + tl.cast(spare, tl.int64) * (HEADS * HEAD_SIZE)
                _store_rows(first, zeros, queries - spare, HEADS, HEAD_SIZE)
            return
        queries = tl.minimum(tl.load(cu_seqlens + sequence + 1), queries) - row
        if start >= queries:
            return
        keys = queries
        query_row, key_row = row.to(tl.int64) + start, row.to(tl.int64)
    else:
        query_row, key_row = sequence.to(tl.int64) * queries + start, sequence.to(tl.int64) * keys

    query = start + tl.arange(0, BLOCK_M)
    q += query_row * Q_WIDTH + (Q_OFFSET + head * HEAD_SIZE)
    q_tile = _load_rows(q, tl.arange(0, BLOCK_M), query < queries, Q_WIDTH, HEAD_SIZE, BLOCK_D)
    kv_head = head // (HEADS // KV_HEADS)
    k += key_row * K_WIDTH + (K_OFFSET + kv_head * HEAD_SIZE)
    v += key_row * V_WIDTH + (V_OFFSET + kv_head * HEAD_SIZE)
    if relative is not None:
        relative += head * (2 * REACH + 1) + REACH
    if bias is not None:
        plane = tl.minimum(sequence, bias_batch - 1) * bias_heads + tl.minimum(head, bias_heads - 1)
        bias += (plane.to(tl.int64) * bias_queries + tl.minimum(query, bias_queries - 1)[:, None]) * keys

    # Some query of the tile sees [low, high), and all of them see [inner_low, inner_high).
    if mask is not None:
        mask += key_row
        low, high, real = _real_keys(mask, keys)
        inner_high = tl.where(real == high - low, high, 0)  # with a hole, any tile may be an edge
    else:
        low, high, inner_high = 0, keys, keys
    inner_low = low
    if BEFORE >= 0:
        low, inner_low = tl.maximum(low, start - BEFORE), tl.maximum(low, start + (BLOCK_M - 1 - BEFORE))
    if AFTER >= 0:
        high, inner_high = tl.minimum(high, start + (BLOCK_M + AFTER)), tl.minimum(inner_high, start + (AFTER + 1))
    left = (inner_low - low + (BLOCK_N - 1)) // BLOCK_N
    inner = tl.maximum(tl.maximum(inner_high - low, 0) // BLOCK_N - left, 0)
    edges = (tl.maximum(high - low, 0) + (BLOCK_N - 1)) // BLOCK_N - inner

    FACTOR: tl.constexpr = SOFTCAP if SOFTCAP > 0 else SCALE  # what turns the result of `_product` into scores
    top = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    context = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for tile in range(left, left + inner):
        key = low + tile * BLOCK_N + tl.arange(0, BLOCK_N)
        scores = _product(q_tile, _load_rows(k, key, None, K_WIDTH, HEAD_SIZE, BLOCK_D), SCALE, SOFTCAP)
        scores = _biased(scores, query, key, None, relative, bias, FACTOR, REACH)
        v_tile = _load_rows(v, key, None, V_WIDTH, HEAD_SIZE, BLOCK_D)
        top, total, context = _accumulate(top, total, context, scores, v_tile, relative, bias, FACTOR, bias is not None)
    for edge in tl.range(0, edges, num_stages=1):
        key = low + tl.where(edge < left, edge, edge + inner) * BLOCK_N + tl.arange(0, BLOCK_N)
        present, wanted = key < high, True
        if mask is not None:
            present = tl.load(mask + key, present, other=0) != 0
            wanted = tl.max(present.to(tl.int32)) != 0
        if wanted:
            k_tile = _load_rows(k, key, present, K_WIDTH, HEAD_SIZE, BLOCK_D)
            v_tile = _load_rows(v, key, present, V_WIDTH, HEAD_SIZE, BLOCK_D)
            scores = _product(q_tile, k_tile, SCALE, SOFTCAP)
            scores = _biased(scores, query, key, present, relative, bias, FACTOR, REACH)
            scores = tl.where(_visible(query, key, present, BEFORE, AFTER), scores, float("-inf"))
            top, total, context = _accumulate(top, total, context, scores, v_tile, relative, bias, FACTOR, True)

    context *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    _store_rows(out + query_row * (HEADS * HEAD_SIZE), context, queries - start, HEADS, HEAD_SIZE)


@triton.jit
def _real_keys(mask: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, ...]:
    """The index of the first real key, the index after the last one, and the number of real keys."""
    low, high, real = tl.full((_SCAN,), 2**30, tl.int32), tl.zeros((_SCAN,), tl.int32), tl.zeros((_SCAN,), tl.int32)
    for start in tl.range(0, keys, _SCAN, num_stages=1):
        key = start + tl.arange(0, _SCAN)
        is_real = tl.load(mask + key, key < keys, other=0) != 0
        low = tl.where(is_real, tl.minimum(low, key), low)
        high = tl.where(is_real, key + 1, high)
        real += is_real.to(tl.int32)
    return tl.min(low), tl.max(high), tl.sum(real)


@triton.jit
def _visible(
    query: tl.tensor, key: tl.tensor, present: tl.tensor,
    BEFORE: tl.constexpr, AFTER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    visible = present[None, :]
    if BEFORE >= 0:
        visible = visible & (key[None, :] >= query[:, None] - BEFORE)
    if AFTER >= 0:
        visible = visible & (key[None, :] <= query[:, None] + AFTER)
    return visible


@triton.jit
def _product(q_tile: tl.tensor, k_tile: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Q times K, or under a soft cap `tanh(product * SCALE / SOFTCAP)`."""
    product = _dot(q_tile, tl.trans(k_tile), None)
    if SOFTCAP > 0:
        product = 1 - 2 / (tl.exp2(product * (2 * _LOG2_E * SCALE / SOFTCAP)) + 1)
    return product


@triton.jit
def _biased(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, present: tl.tensor, relative: tl.tensor, bias: tl.tensor,
    SCALE: tl.constexpr, REACH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scale the scores and add the bias. With no bias, a positive scale is left to `_accumulate`'s exponent."""
    if relative is not None:
        distance = tl.minimum(tl.maximum(key[None, :] - query[:, None], -REACH), REACH)
        scores = scores * SCALE + tl.load(relative + distance)
    elif bias is not None:
        if present is None:
            added = tl.load(bias + key[None, :])
        else:
            added = tl.load(bias + key[None, :], present[None, :], other=0.0)
        scores = scores * SCALE + tl.where(added == float("-inf"), added, tl.maximum(added, _LOWEST_BIAS))
    elif SCALE <= 0:
        scores *= SCALE
    return scores


@triton.jit
def _accumulate(
    top: tl.tensor, total: tl.tensor, context: tl.tensor, scores: tl.tensor, v_tile: tl.tensor, relative: tl.tensor,
    bias: tl.tensor,
    SCALE: tl.constexpr, MAY_BE_BLIND: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold one tile into each query's running maximum, sum of weights and weighted sum of values."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top) if MAY_BE_BLIND else new_top
    if relative is None and bias is None and SCALE > 0:
        # One fused multiply-add a score. Beside a huge bias its rounding error alone would overflow.
        weights = tl.exp2(scores * (SCALE * _LOG2_E) - (shift * (SCALE * _LOG2_E))[:, None])
        decay = tl.exp2((top - shift) * (SCALE * _LOG2_E))
    else:
        weights = tl.exp2((scores - shift[:, None]) * _LOG2_E)
        decay = tl.exp2((top - shift) * _LOG2_E)
    context = _dot(weights.to(v_tile.dtype), v_tile, context * decay[:, None])
    return new_top, total * decay + tl.sum(weights, 1), context


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, onto: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        onto = tl.dot(a, b, onto, input_precision="tf32x3")  # plain TF32 has the 10 bits of fp16
    elif _INTERPRETED:  # the interpreter's bf16 product is wrong
        onto = tl.dot(a.to(tl.float32), b.to(tl.float32), onto)
    else:
        onto = tl.dot(a, b, onto)
    return onto


@triton.jit
def _load_rows(
    base: tl.tensor, rows: tl.tensor, present: tl.tensor,
    WIDTH: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = tl.arange(0, BLOCK_D)[None, :]
    pointers = base + rows[:, None] * WIDTH + columns
    if present is not None:
        tile = tl.load(pointers, present[:, None] & (columns < HEAD_SIZE), other=0.0)
    elif HEAD_SIZE < BLOCK_D:
        tile = tl.load(pointers, columns < HEAD_SIZE, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _store_rows(
    out: tl.tensor, tile: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + rows * (HEADS * HEAD_SIZE) + columns, tile, (rows < count) & (columns < HEAD_SIZE))
