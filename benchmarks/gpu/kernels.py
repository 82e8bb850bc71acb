"""Each kernel beside its peers, in fp16."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.correctness import on_device
from benchmarks.gpu.race import Call, compiled, race, speedup
from benchmarks.gpu.tables import OURS
from tests.support.kernel_cases import Case, attention_case, norm_case, rotary_case
from trtfuse.plugins.ops.attention import FusedAttention, GroupedAttention, heads_of
from trtfuse.plugins.ops.embed_norm import EmbedNorm
from trtfuse.plugins.ops.rotary import Rotary
from trtfuse.plugins.ops.skip_norm import SkipNorm
from trtfuse.runtime.backends.kernels_torch import run_plugin

TOKENS = 16384
ATTENTION_TARGETS = {64: 1.2, 256: 1.0, 512: 1.0}  # by mean length, against the fastest peer
GROUPED_TARGETS = {512: 0.9, 4096: 0.9}
BANDWIDTH_TARGET = 0.85
_COPIES = 4  # of a norm's inputs, taken in turn so that they do not stay in the L2 cache


def lengths_around(mean: int, tokens: int) -> list[int]:
    """Spread evenly from half the mean to one and a half times it."""
    spread = np.linspace(mean / 2, 3 * mean / 2, max(2, tokens // mean)).round().astype(int)
    return np.random.default_rng(0).permutation(spread).tolist()


def attention_rows(device: str, toy: bool) -> Iterator[dict[str, Any]]:
    for mean, target in {4: 1.0}.items() if toy else ATTENTION_TARGETS.items():
        case = attention_case(
            FusedAttention("Packed"), lengths_around(mean, 8 if toy else TOKENS), heads=2 if toy else 12
        )
        row = race(_attention_makers(case, on_device(case, device)), device)
        yield {"case": f"packed attention, mean length {mean}", **row, "ratio": speedup(row), "target": target}
    for mean, target in {4: 1.0}.items() if toy else GROUPED_TARGETS.items():
        lengths = lengths_around(mean, 8 if toy else TOKENS)
        case = attention_case(GroupedAttention("Packed"), lengths, heads=2 if toy else 16, head_size=128, after=0)
        row = race(_attention_makers(case, on_device(case, device)), device)
        yield {"case": f"grouped causal attention, mean length {mean}", **row, "ratio": speedup(row), "target": target}


def _attention_makers(case: Case, tensors: list[torch.Tensor]) -> dict[str, Callable[[], Call]]:
    merged, cu, longest, aten = tensors[0], tensors[3], len(tensors[4]), torch.ops.aten
    counts, is_causal = [heads_of(x, case.attrs) for x in "qkv"], case.attrs["after"] == 0
    q, k, v = merged.view(len(merged), sum(counts), -1).split(counts, 1)

    def padded(backend: SDPBackend) -> Call:
        rows = cu[:-1, None] + torch.arange(longest, device=cu.device)
        real = rows < cu[1:, None]
        operands = [x[rows * real].transpose(1, 2) for x in (q, k, v)]
        options = {"is_causal": True, "enable_gqa": True} if is_causal else {"attn_mask": real[:, None, None]}

        def call() -> torch.Tensor:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(*operands, **options)

        return call

    return {
        OURS: lambda: functools.partial(run_plugin, case.op, tensors, case.attrs),
        "flash varlen": lambda: (
            lambda: aten._flash_attention_forward(q, k, v, cu, cu, longest, longest, 0.0, is_causal, False)
        ),
        "cuDNN varlen": lambda: (
            lambda: aten._cudnn_attention_forward(q, k, v, None, cu, cu, longest, longest, False, 0.0, is_causal)
        ),
        "cuDNN padded": lambda: padded(SDPBackend.CUDNN_ATTENTION if cu.is_cuda else SDPBackend.MATH),
    }


def _skip_norm(x: torch.Tensor, residual: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x + residual, gamma.shape, gamma, beta)


def _embed_norm(*tensors: torch.Tensor) -> torch.Tensor:
    rows = [functional.embedding(ids, table) for ids, table in zip(tensors[:3], tensors[3:6])]
    return _skip_norm(rows[0] + rows[1], rows[2], *tensors[6:])


def norm_rows(device: str, toy: bool) -> Iterator[dict[str, Any]]:
    """The copy moves the bytes that the kernel must: for EmbedNorm, the word rows and the output."""
    rows, hidden, vocab = (8, 32, 50) if toy else (TOKENS, 768, 30522)
    for op, peer, passes in ((SkipNorm(), _skip_norm, 3), (EmbedNorm(tables=3), _embed_norm, 2)):
        case = norm_case(op, rows, hidden, vocab=vocab)
        sets = [on_device(case, device) for _ in range(_COPIES)]
        blocks = [[torch.zeros(rows * hidden * passes // 2, dtype=torch.float16, device=device)] for _ in sets]
        makers = {
            OURS: functools.partial(_in_turn, lambda *tensors, c=case: run_plugin(c.op, tensors, c.attrs), sets),
            "torch.compile": functools.partial(_in_turn, compiled(peer, device), sets),
            "copy": functools.partial(_in_turn, torch.clone, blocks),
        }
        row = race(makers, device, repeats=3 * _COPIES)
        label = f"{op.family}, {rows} tokens: share of the copy's bandwidth"
        yield {"case": label, **row, "ratio": speedup(row, over=("copy",)), "target": BANDWIDTH_TARGET}


def rotary_rows(device: str, toy: bool) -> Iterator[dict[str, Any]]:
    """At the sizes of ModernBERT-base and Qwen3-0.6B. The copy moves the bytes of Q, K, the angles and the output."""
    rows = 8 if toy else TOKENS
    for op, heads, kv_heads, head_size in ((Rotary(), 12, 12, 64), (Rotary("Rms"), 16, 8, 128)):
        case = rotary_case(op, rows, "float16", heads, kv_heads, head_size)
        sets = [on_device(case, device) for _ in range(_COPIES)]
        moved = 2 * rows * (heads + kv_heads) * head_size * 2 + case.arrays[2].nbytes + case.arrays[3].nbytes
        blocks = [[torch.zeros(moved // 8, dtype=torch.float32, device=device)] for _ in sets]
        makers = {
            OURS: functools.partial(_in_turn, lambda *tensors, c=case: run_plugin(c.op, tensors, c.attrs), sets),
            "copy": functools.partial(_in_turn, torch.clone, blocks),
        }
        row = race(makers, device, repeats=3 * _COPIES)
        label = f"{op.op_type}, {rows} tokens: share of the copy's bandwidth"
        yield {"case": label, **row, "ratio": speedup(row), "target": BANDWIDTH_TARGET}


def _in_turn(function: Callable[..., Any], sets: Sequence[Sequence[torch.Tensor]]) -> Call:
    turns = itertools.cycle(sets)
    return lambda: function(*next(turns))
