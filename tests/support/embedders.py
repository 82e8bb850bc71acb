"""Small embedders with rotary positions and grouped heads, in many spellings and with faults."""

from dataclasses import dataclass, replace

import numpy as np
import onnx

from tests.support.encoders import VOCAB, Builder, Spec

SPELLINGS = {
    "rotation": ["halves", "products", "pairs", "stacked pairs", "op", "op pairs"],
    "part": [1, 0.5],
    "angles": ["computed", "table", "input", "input table", "counted"],
    "head_norm": ["", "rms", "layer", "layer by head"],
    "repeat": ["expand", "gather", "tile"],
    "kv_heads": [1, 2, 4],
    "softcap": [0, 3.0],
    "band": ["all", "causal", "window"],
    "mask": ["add", "where", "lowest"],
    "scale": ["scores", "query", "both"],
    "head": ["tokens", "mean", "last column", "flipped", "flagged", "counted"],
}


@dataclass(frozen=True)
class Embedder(Spec):
    heads: int = 4
    kv_heads: int = 2
    prenorm: bool = True
    rotation: str = "halves"
    part: float = 1  # of a head that turns
    angles: str = "computed"
    head_norm: str = ""
    repeat: str = "expand"
    softcap: float = 0


def draw(seed):
    rng = np.random.default_rng(seed)
    chosen = {name: values[rng.integers(len(values))] for name, values in SPELLINGS.items()}
    return Embedder(head_size=int(rng.choice([8, 16, 20])), **chosen)


def embedder(spec=None, **changes):
    return EmbedderBuilder(replace(spec or Embedder(), **changes)).model()


def nodes_in_a_layer(model):
    """The op types from the first attention up to the second."""
    nodes = model.graph.node
    first, second = [index for index, node in enumerate(nodes) if "Attention" in node.op_type][:2]
    after, found = set(nodes[first].output), [nodes[first].op_type]
    for node in nodes[first + 1 : second]:
        if after.intersection(node.input):
            after.update(node.output)
            found.append(node.op_type)
    return found


class EmbedderBuilder(Builder):
    def columns(self, x, start, stop, step=1):
        return self.op("Slice", x, [start], [stop], [-1], [step])

    def tables(self, pairs, base=100.0):
        """cos and sin, as [batch or 1, seq, pairs]."""
        op, spec, frequencies = self.op, self.spec, base ** -np.linspace(0, 1, pairs)
        if "table" in spec.angles:
            angles = np.arange(spec.positions)[:, None] * frequencies
            return [op("Gather", curve(angles), self.positions) for curve in (np.cos, np.sin)]
        place = op("Cast<to = 1>", op("Unsqueeze", self.positions, [2]))
        place = op("Sqrt", place) if spec.mutation == "uneven angles" else place
        angles = op("Mul", place, frequencies)
        return op("Cos", angles), op("Sin", angles)

    def rotated(self, x, base=100.0):
        op, spec, kind = self.op, self.spec, self.spec.rotation
        half = int(spec.head_size * spec.part) // 2
        cos, sin = self.tables(half, base)
        if kind.startswith("op"):
            shape = op("Concat<axis = 0>", op("Shape", "ids"), [half])
            options = f"interleaved = {int(kind == 'op pairs')}, rotary_embedding_dim = {2 * half}"
            return op(f"RotaryEmbedding<{options}>", x, *(op("Expand", table, shape) for table in (cos, sin)))
        cos, sin = (op("Unsqueeze", table, [1]) for table in (cos, sin))
        if "pairs" in kind:
            first, second = (self.columns(x, start, 2 * half, 2) for start in (0, 1))
        else:
            first, second = self.columns(x, 0, half), self.columns(x, half, 2 * half)

        def joined(a, b):
            if "pairs" not in kind:
                return op("Concat<axis = -1>", a, b)
            stacked = op("Concat<axis = -1>", op("Unsqueeze", a, [-1]), op("Unsqueeze", b, [-1]))
            return op("Reshape", stacked, [0, 0, 0, -1])

        if kind in ("halves", "pairs"):
            partners = joined(second if spec.mutation == "no sign" else op("Neg", second), first)
            if spec.mutation == "partner of another token":
                partners = op("Slice", partners, [-1], [-(2**40)], [2], [-1])
            own = op("Mul", self.columns(x, 0, 2 * half), joined(cos, cos))
            turned = op("Add", own, op("Mul", joined(sin, sin), partners))
        else:
            real = op("Sub", op("Mul", first, cos), op("Mul", second, sin))
            turned = joined(real, op("Add", op("Mul", second, cos), op("Mul", first, sin)))
        if spec.mutation == "clipped":
            turned = op("Clip", turned, -1.0, 1.0)
        if spec.mutation == "scaled by head":
            turned = op(
                "Mul", turned, op("Slice", self.normal(spec.heads, 1, 1), [0], op("Shape<start = 1, end = 2>", x))
            )
        return op("Concat<axis = -1>", turned, self.columns(x, 2 * half, spec.head_size))  # the rest may be empty

    def repeated(self, x):
        op, spec = self.op, self.spec
        group = spec.heads // spec.kv_heads
        if spec.mutation == "heads in turn":
            return op("Tile", x, [1, group, 1, 1])
        if spec.repeat == "gather":
            return op("Gather<axis = 1>", x, np.arange(spec.heads) // group)
        copies = op(spec.repeat.title(), op("Unsqueeze", x, [2]), [1, 1, group, 1, 1])
        return op("Reshape", copies, [0, spec.heads, -1, spec.head_size])

    def heads(self, x):
        op, spec, parts = self.op, self.spec, []
        for name, count in zip("qkv", (spec.heads, spec.kv_heads, spec.kv_heads)):
            part = op("Reshape", self.dense(x, self.width, count * spec.head_size), [0, 0, count, -1])
            if name != "v" and spec.head_norm:
                weights = [1 + self.normal(spec.head_size, scale=0.3) for _ in range(1 + (spec.head_norm == "layer"))]
                epsilon = 0.5 if spec.mutation == "two epsilons" and name == "k" else 1e-2
                norm = "RMSNormalization" if spec.head_norm == "rms" else "LayerNormalization"
                part = op(f"{norm}<epsilon = {epsilon}>", part, *weights)
                if spec.head_norm == "layer by head":
                    part = op("Mul", part, 1 + self.normal(count, spec.head_size, scale=0.3))
            part = op("Transpose<perm = [0, 2, 1, 3]>", part)
            if name != "v" and spec.rotation:
                part = self.rotated(part, 30.0 if spec.mutation == "two bases" and name == "k" else 100.0)
            parts.append(part if name == "q" else self.repeated(part))
        return parts

    def masked(self, scores):
        def capped(x):
            return self.op("Mul", self.op("Tanh", self.op("Div", x, self.spec.softcap)), self.spec.softcap)

        if self.spec.mutation == "cap after mask":
            return capped(super().masked(scores))
        return super().masked(capped(scores) if self.spec.softcap else scores)

    def pool(self, x):
        op, kind = self.op, self.spec.head
        flags = op("Cast<to = 7>", self.real)
        if kind == "last column":
            return op("Gather<axis = 1>", x, -1)
        if kind == "flipped":
            from_the_end = op("ArgMax<axis = 1>", op("Slice", flags, [-1], [-(2**40)], [1], [-1]))
            last = op("Sub", op("Sub", self.length, from_the_end), 1)
        elif kind == "flagged":
            last = op("ArgMax<axis = 1>", op("Mul", op("Range", 0, self.length, 1), flags))
        elif kind == "counted":
            last = op("Sub", op("ReduceSum", flags, [1]), 1)
        else:
            return super().pool(x)
        return op("GatherND<batch_dims = 1>", x, last)

    def model(self):
        op, spec = self.op, self.spec
        self.real, self.length = op("Not", op("Equal", "mask", 0)), op("Gather", op("Shape", "ids"), 1)
        columns = op("Range", 0, self.length, 1)
        self.ahead = op("Sub", columns, op("Unsqueeze", columns, [1]))
        self.positions = "positions" if "input" in spec.angles else op("Unsqueeze", columns, [0])
        if spec.angles == "counted":
            self.positions = op("CumSum", op("Cast<to = 7>", self.real), 1)
        x = op("Gather", self.normal(VOCAB, self.width), "ids")
        if spec.mutation == "absolute positions":
            x = op("Add", x, op("Gather", self.normal(spec.positions, self.width), columns))
        for _ in range(spec.layers):
            x = self.block(self.block(x, self.attention), self.ffn)
        if spec.head == "tokens":
            self.output("states", self.norm(x), f"batch, seq, {self.width}")
        else:
            self.output("pooled", self.pool(self.norm(x)), f"batch, {self.width}")
        names = ["ids", "mask", *(["positions"] if "input" in spec.angles else [])]
        inputs = ", ".join(f"int64[batch, seq] {name}" for name in names)
        header = f'<ir_version: 11, opset_import: ["": 23]> embedder ({inputs}) => ({", ".join(self.outputs)})'
        model = onnx.parser.parse_model(header + "{" + "\n".join(self.lines) + "}")
        model.graph.initializer.extend(self.stored)
        return model
