"""Rotary: an optional norm of each Q and K head, and then their rotary embedding.

    q, k         [..., width]. Each is read from its `*_offset` column on, as attention reads them.
    cos, sin     fp32 [..., rotary_size]: one row a token, which all of its heads share
    gamma, beta  [heads + kv_heads, head_size]
    out          [..., (heads + kv_heads) * head_size]: the heads of Q, and then those of K

In the first `rotary_size` columns of a head, each column of one half is the partner of that column of the other half,
and `out[j] = x[j] * cos[j] + x[partner] * sin[j]`. So in a plain rotation the first half of `sin` is negated. The
other columns pass through. A model that pairs its columns in another way has them reordered in its weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from .base import Attributes, Launch, Operand, PluginOp, Role, TensorTest, power_of_two, product, tiles

HeadNorm = Literal["", "Rms", "LayerNorm"]
ANGLES = ("cos", "sin")

_SPLIT_HEADS = """
    first = Constant<value_ints = [0]>()
    last = Constant<value_ints = [-1]>()
    heads = Constant<value_int: int = @heads>()
    kv_heads = Constant<value_int: int = @kv_heads>()
    head_size = Constant<value_int: int = @head_size>()
    head_size_1d = Unsqueeze(head_size, first)
    q_offset = Constant<value_int: int = @q_offset>()
    q_start = Unsqueeze(q_offset, first)
    q_width = Mul(heads, head_size)
    q_end = Add(q_start, q_width)
    q_own = Slice(q, q_start, q_end, last)
    k_offset = Constant<value_int: int = @k_offset>()
    k_start = Unsqueeze(k_offset, first)
    k_width = Mul(kv_heads, head_size)
    k_end = Add(k_start, k_width)
    k_own = Slice(k, k_start, k_end, last)
    both = Concat<axis = -1>(q_own, k_own)
    both32 = Cast<to = 1>(both)
    lead = Shape<end = -1>(both)
    all_heads = Add(heads, kv_heads)
    all_heads_1d = Unsqueeze(all_heads, first)
    split_shape = Concat<axis = 0>(lead, all_heads_1d, head_size_1d)
    split = Reshape(both32, split_shape)
"""

_SCALE_TO_UNIT = """
    squares = Mul(centred, centred)
    variance = ReduceMean(squares, last)
    epsilon = Constant<value_float: float = @epsilon>()
    radicand = Add(variance, epsilon)
    root = Sqrt(radicand)
    unit = Div(centred, root)
    gamma32 = Cast<to = 1>(gamma)
"""

_NORM = {
    "": "x = Identity(split)",
    "Rms": f"centred = Identity(split) {_SCALE_TO_UNIT} x = Mul(unit, gamma32)",
    "LayerNorm": f"""
        mean = ReduceMean(split, last)
        centred = Sub(split, mean)
        {_SCALE_TO_UNIT}
        scaled = Mul(unit, gamma32)
        beta32 = Cast<to = 1>(beta)
        x = Add(scaled, beta32)
    """,
}

_ROTATE = """
    rotary_size = Shape<start = -1>(cos)
    two = Constant<value_int = 2>()
    half = Div(rotary_size, two)
    turning = Slice(x, first, rotary_size, last)
    low = Slice(x, first, half, last)
    high = Slice(x, half, rotary_size, last)
    rest = Slice(x, rotary_size, head_size_1d, last)
    partners = Concat<axis = -1>(high, low)
    head_axis = Constant<value_ints = [-2]>()
    cos_by_head = Unsqueeze(cos, head_axis)
    sin_by_head = Unsqueeze(sin, head_axis)
    own_share = Mul(turning, cos_by_head)
    partner_share = Mul(partners, sin_by_head)
    turned = Add(own_share, partner_share)
    whole = Concat<axis = -1>(turned, rest)
    merged_shape = Shape(both)
    out32 = Reshape(whole, merged_shape)
    out = CastLike(out32, q)
"""


@dataclass(frozen=True)
class Rotary(PluginOp):
    norm: HeadNorm = ""

    family: ClassVar[str] = "Rotary"
    token_wise: ClassVar[bool] = True
    attributes: ClassVar[dict[str, type]] = {
        "heads": int,
        "kv_heads": int,
        "head_size": int,
        "q_offset": int,
        "k_offset": int,
        "epsilon": float,
    }

    @property
    def op_type(self) -> str:
        return self.family + self.norm

    @property
    def weights(self) -> tuple[str, ...]:
        return {"": (), "Rms": ("gamma",), "LayerNorm": ("gamma", "beta")}[self.norm]

    @property
    def roles(self) -> dict[str, Role]:
        return dict.fromkeys(("q", "k", *ANGLES), Role.ROWS) | dict.fromkeys(self.weights, Role.WEIGHT)

    def half_inputs(self, floats: Sequence[str], fits: TensorTest, is_half: TensorTest) -> list[str]:
        return super().half_inputs([name for name in floats if name not in ANGLES], fits, is_half)

    def body(self) -> str:
        return "\n".join([_SPLIT_HEADS, _NORM[self.norm], _ROTATE])

    def results(self, inputs: Sequence[Operand], attrs: Attributes) -> list[Operand]:
        q = inputs[0]
        return [Operand((*q.shape[:-1], (attrs["heads"] + attrs["kv_heads"]) * attrs["head_size"]), q.dtype)]

    def launch(self, inputs: Sequence[Operand], attrs: Attributes, arch: int) -> Launch:
        q, k, cos, *_ = inputs
        rows, half, all_heads = product(q.shape[:-1]), cos.shape[-1] // 2, attrs["heads"] + attrs["kv_heads"]
        rest = attrs["head_size"] - 2 * half
        # A thread takes one 16-byte load of each half and up to two of the rest, and keeps its angles for a few heads.
        block_rows = max(1, 1024 // power_of_two(max(half, rest // 2, 8)))
        group = next(count for count in (4, 3, 2, 1) if all_heads % count == 0)
        constants = {name.upper(): attrs[name] for name in self.attributes}
        constants |= {"Q_WIDTH": q.shape[-1], "K_WIDTH": k.shape[-1], "HALF": half, "GROUP": group, "ROWS": block_rows}
        constants |= {"BLOCK_HALF": power_of_two(half), "BLOCK_REST": power_of_two(max(1, rest))}
        return Launch("rotary.rotary", (tiles(rows, block_rows), all_heads // group, 1), {"rows": rows}, constants, 4)


VARIANTS = [Rotary(), Rotary("Rms"), Rotary("LayerNorm")]
