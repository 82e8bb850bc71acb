"""A rotary embedder of any size as ONNX, spelled as an exporter would, without needing one."""

from typing import NamedTuple

import numpy as np
import onnx

from benchmarks.encoder import random_weights, with_weights
from trtfuse.onnx_model.light_model import LightModel

BASE = 1e4  # of the rotary angles
EPSILON = 1e-6


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    is_decoder: bool  # causal, with RMSNorm, SiLU and a norm on each Q and K head. Else LayerNorm and GELU.
    window: int = 0  # keys to each side, in two layers of three
    vocab: int = 30522  # it does not affect the time

    def window_of(self, layer: int) -> int:
        return self.window if layer % 3 else 0

    def layer_weights(self, layer: int) -> dict[str, np.ndarray]:
        """Each matrix is [inputs, outputs]."""
        hidden, width, kv_width = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = {"q": (hidden, width), "k": (hidden, kv_width), "v": (hidden, kv_width), "o": (width, hidden)}
        matrices |= {"gate": (hidden, self.inner), "up": (hidden, self.inner), "down": (self.inner, hidden)}
        gains = {"before": hidden, "between": hidden}
        gains |= {"q_norm": self.head_size, "k_norm": self.head_size} if self.is_decoder else {}
        weights = {name: random_weights(f"{layer}.{name}", shape) for name, shape in matrices.items()}
        return weights | {name: 1 + random_weights(f"{layer}.{name}", (size,)) for name, size in gains.items()}

    def outer_weights(self) -> dict[str, np.ndarray]:
        return {
            "words": 30 * random_weights("words", (self.vocab, self.hidden)),
            "final": 1 + random_weights("final", (self.hidden,)),
            "frequencies": (BASE ** -(np.arange(0, self.head_size, 2) / self.head_size)).astype(np.float32),
        }


MODERNBERT_BASE = Shape(22, 768, 12, 12, 64, 1152, is_decoder=False, window=64)
QWEN3_SMALL = Shape(28, 1024, 16, 8, 128, 3072, is_decoder=True)


def embedder(shape: Shape) -> LightModel:
    stored, lines, size = shape.outer_weights(), [], shape.head_size

    def add(expression: str) -> str:
        lines.append(f"t{len(lines)} = {expression}")
        return f"t{len(lines) - 1}"

    def ints(*values: int) -> str:
        return add(f"Constant<value_ints = {list(values)}>()")

    def norm(x: str, gain: str) -> str:
        return add(f"{'RMS' if shape.is_decoder else 'Layer'}Normalization<epsilon = {EPSILON}>({x}, {gain})")

    def by_head(x: str, weight: str, heads: int, is_rotated: bool) -> str:
        y = add(f"Reshape({add(f'MatMul({x}, {weight})')}, {ints(0, 0, heads, size)})")
        y = norm(y, f"{weight}_norm") if is_rotated and shape.is_decoder else y
        y = add(f"Transpose<perm = [0, 2, 1, 3]>({y})")
        if is_rotated:
            low, high = (add(f"Slice({y}, {ints(at)}, {ints(at + size // 2)}, {ints(-1)})") for at in (0, size // 2))
            partners = add(f"Concat<axis = -1>({add(f'Neg({high})')}, {low})")
            y = add(f"Add({add(f'Mul({y}, cos)')}, {add(f'Mul({partners}, sin)')})")
        return y

    x = "embedded"
    for layer in range(shape.layers):
        name = f"layer{layer}_"
        stored |= {name + part: value for part, value in shape.layer_weights(layer).items()}
        y = norm(x, f"{name}before")
        counts = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        q, k, v = (by_head(y, name + part, heads, part != "v") for part, heads in counts.items())
        mask = "causal" if shape.is_decoder else "local" if shape.window_of(layer) else "everywhere"
        context = add(f"Transpose<perm = [0, 2, 1, 3]>({add(f'Attention({q}, {k}, {v}, {mask})')})")
        joined = add(f"Reshape({context}, {ints(0, 0, -1)})")
        x = add(f"Add({x}, {add(f'MatMul({joined}, {name}o)')})")
        y = norm(x, f"{name}between")
        gate, up = (add(f"MatMul({y}, {name}{part})") for part in ("gate", "up"))
        active = add(f"Mul({gate}, {add(f'Sigmoid({gate})')})" if shape.is_decoder else f"Gelu({gate})")
        inner = add(f"Mul({active}, {up})")
        x = add(f"Add({x}, {add(f'MatMul({inner}, {name}down)')})")
    x = norm(x, "final")

    model = onnx.parser.parse_model(f"""
        <ir_version: 11, opset_import: ["": 23]>
        embedder (int64[batch, seq] input_ids, int64[batch, seq] attention_mask)
            => (float[batch, seq, {shape.hidden}] last_hidden_state)
        <int64[2] middle = {{1, 2}}, int64[1] second = {{1}}, int64 zero = {{0}}, int64 one = {{1}},
         int64 window = {{{shape.window}}}>
        {{
            embedded = Gather(words, input_ids)
            sizes = Shape(input_ids)  length = Gather(sizes, one)  key = Range(zero, length, one)
            query = Unsqueeze(key, second)  ahead = Sub(key, query)  distance = Abs(ahead)
            place = Cast<to = 1>(query)  half = Mul(place, frequencies)  angles = Concat<axis = -1>(half, half)
            cos = Cos(angles)  sin = Sin(angles)
            flags = Cast<to = 9>(attention_mask)  real = Unsqueeze(flags, middle)
            any = GreaterOrEqual(distance, zero)  everywhere = And(real, any)
            near = LessOrEqual(distance, window)  local = And(real, near)
            earlier = LessOrEqual(ahead, zero)  causal = And(real, earlier)
            {" ".join(lines)}
            last_hidden_state = Identity({x})
        }}""")
    return with_weights(model, stored)
