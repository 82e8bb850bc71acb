"""Small encoders in ONNX's text syntax, in many spellings and with departures from BERT."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import numpy_helper

VOCAB = 40
SPELLINGS = {
    "scale": ["scores", "divide", "query", "both"],
    "product": ["matmul", "einsum", "folded"],
    "qkv": ["apart", "merged", "interleaved"],
    "dense": ["matmul", "gemm"],
    "norm": ["op", "spelled", "reciprocal", "rms"],
    "activation": ["gelu", "erf", "tanh form", "relu", "silu", "gated"],
    "mask": ["add", "where", "lowest", "inverted", "ids", "outer"],
    "band": ["all", "causal", "window"],
    "relative": [False, True],
    "prenorm": [False, True],
    "head": ["tokens", "first", "mean", "max"],
}
# Each changes what the encoder computes, in a way that a careless match would miss.
MUTATIONS = [
    "weak mask",
    "softmax over queries",
    "epsilon outside",
    "false gelu",
    "probabilities out",
    "sum out",
    "scaled residual",
    "squared weights",
    "scale by length",
    "captured",
]


@dataclass(frozen=True)
class Spec:
    layers: int = 1
    heads: int = 2
    head_size: int = 16
    scale: str = "scores"
    product: str = "matmul"
    qkv: str = "apart"
    dense: str = "matmul"
    norm: str = "op"
    activation: str = "gelu"
    mask: str = "add"
    band: str = "all"
    relative: bool = False
    prenorm: bool = False
    head: str = "tokens"
    mutation: str = ""
    positions: int = 48
    gain: float = 1  # of the FFN's output


def draw(seed):
    rng = np.random.default_rng(seed)
    chosen = {name: values[rng.integers(len(values))] for name, values in SPELLINGS.items()}
    return Spec(int(rng.integers(1, 3)), int(rng.integers(1, 5)), int(rng.choice([8, 12, 16, 26])), **chosen)


def encoder(spec=None, **changes):
    return Builder(replace(spec or Spec(), **changes)).model()


def feed(model, lengths=(5, 2, 9), seq=9, padding="right"):
    """Inputs as a tokenizer makes them, and which tokens are real."""
    real = np.arange(seq) < np.array(lengths)[:, None]
    if padding == "left":
        real = real[:, ::-1].copy()
    if padding == "holes":
        real &= np.arange(seq) % 3 != 1
    given = {"ids": np.random.default_rng(seq).integers(1, VOCAB, real.shape) * real}
    given |= {"mask": real.astype(np.int64), "hidden": (~real).astype(np.int64), "positions": 2 * real.cumsum(1)}
    return {info.name: given[info.name] for info in model.graph.input}, real


class Builder:
    def __init__(self, spec):
        self.spec, self.width = spec, spec.heads * spec.head_size
        self.lines, self.stored, self.outputs, self.rng = [], [], [], np.random.default_rng(0)

    def op(self, kind, *inputs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.lines.append(f"[n{len(self.lines)}] t{len(self.lines)} = {kind}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.stored.append(numpy_helper.from_array(array, f"c{len(self.stored)}"))
        return self.stored[-1].name

    def normal(self, *shape, scale=1.0):
        return self.rng.normal(size=shape) * scale

    def output(self, name, tensor, shape):
        self.lines.append(f"{name} = Identity({tensor})")
        self.outputs.append(f"float[{shape}] {name}")

    def dense(self, x, height, width, gain=1.0):
        op, weight, bias = self.op, self.normal(height, width, scale=gain * height**-0.5), self.normal(width, scale=0.1)
        if self.spec.dense == "matmul":
            return op("Add", op("MatMul", x, weight), bias)
        flat = op("Gemm<transB = 1>", op("Reshape", x, [-1, height]), weight.T, bias)
        return op("Reshape", flat, op("Concat<axis = 0>", op("Shape<end = 2>", x), [width]))

    def norm(self, x):
        op, kind = self.op, self.spec.norm
        gamma, beta = 1 + self.normal(self.width, scale=0.1), self.normal(self.width, scale=0.1)
        if kind == "op" and self.spec.mutation != "epsilon outside":
            return op("LayerNormalization<epsilon = 1e-3>", x, gamma, beta)
        centred = x if kind == "rms" else op("Sub", x, op("ReduceMean", x, [-1]))
        variance = op("ReduceMean", op("Pow", centred, 2.0), [-1])
        is_outside = self.spec.mutation == "epsilon outside"
        root = op("Add", op("Sqrt", variance), 0.05) if is_outside else op("Sqrt", op("Add", variance, 1e-3))
        unit = op("Div", centred, root) if kind == "spelled" else op("Mul", centred, op("Reciprocal", root))
        return op("Mul", unit, gamma) if kind == "rms" else op("Add", op("Mul", unit, gamma), beta)

    def ffn(self, x):
        op, kind, inner = self.op, self.spec.activation, 2 * self.width
        z = self.dense(x, self.width, inner)
        if kind == "erf" or self.spec.mutation == "false gelu":
            root = 1.3 if self.spec.mutation == "false gelu" else 2**0.5
            y = op("Mul", op("Mul", z, op("Add", op("Erf", op("Div", z, root)), 1.0)), 0.5)
        elif kind == "tanh form":
            cubic = op("Add", z, op("Mul", op("Pow", z, 3.0), 0.044715))
            y = op("Mul", op("Mul", z, 0.5), op("Add", op("Tanh", op("Mul", cubic, (2 / np.pi) ** 0.5)), 1.0))
        else:
            y = op("Mul", op("Sigmoid", z), z) if kind == "silu" else op("Relu" if kind == "relu" else "Gelu", z)
        y = op("Mul", self.dense(x, self.width, inner), y) if kind == "gated" else y
        return self.dense(y, inner, self.width, self.spec.gain)

    def heads(self, x):
        op, spec, width = self.op, self.spec, self.width
        if spec.qkv == "apart":
            parts = [op("Reshape", self.dense(x, width, width), [0, 0, spec.heads, -1]) for _ in "qkv"]
        else:
            shape, axis = ([0, 0, 3, spec.heads, -1], 2) if spec.qkv == "merged" else ([0, 0, spec.heads, 3, -1], 3)
            merged = op("Reshape", self.dense(x, width, 3 * width), shape)
            parts = [op(f"Gather<axis = {axis}>", merged, index) for index in range(3)]
        return [op("Transpose<perm = [0, 2, 1, 3]>", part) for part in parts]

    def product(self, a, b, transposed):
        op, kind = self.op, self.spec.product
        if kind == "einsum":
            return op(f'Einsum<equation = "bhij,{"bhkj" if transposed else "bhjk"}->bhik">', a, b)
        b = op("Transpose<perm = [0, 1, 3, 2]>", b) if transposed else b
        if kind == "matmul":
            return op("MatMul", a, b)
        a3, b3 = (op("Reshape", x, op("Concat<axis = 0>", [-1], op("Shape<start = 2>", x))) for x in (a, b))
        return op("Reshape", op("MatMul", a3, b3), op("Concat<axis = 0>", op("Shape<end = 3>", a), [-1]))

    def masked(self, scores):
        op, spec = self.op, self.spec
        if spec.relative:
            table = self.normal(spec.heads, 7)
            scores = op("Add", scores, op("Gather<axis = 1>", table, op("Add", op("Clip", self.ahead, -3, 3), 3)))
        visible = op("Unsqueeze", self.real, [1, 2])
        if spec.mask == "outer":
            visible = op("And", visible, op("Unsqueeze", self.real, [1, 3]))
        if spec.band != "all":
            visible = op(
                "And",
                visible,
                op("LessOrEqual", *((self.ahead, 0) if spec.band == "causal" else (op("Abs", self.ahead), 3))),
            )
        fill = -3.0 if spec.mutation == "weak mask" else float(np.finfo("f").min) if spec.mask == "lowest" else -1e4
        if spec.mask == "where":
            return op("Where", visible, scores, fill)
        return op("Add", scores, op("Mul", op("Sub", 1.0, op("Cast<to = 1>", visible)), fill))

    def attention(self, x):
        op, spec, scale = self.op, self.spec, self.spec.head_size**-0.5
        q, k, v = self.heads(x)
        q = op("Mul", q, {"query": scale, "both": scale**0.5}[spec.scale]) if spec.scale in ("query", "both") else q
        scores = self.product(q, op("Mul", scale**0.5, k) if spec.scale == "both" else k, transposed=True)
        scores = op("Mul", scores, scale) if spec.scale == "scores" else scores
        scores = op("Div", scores, 1 / scale) if spec.scale == "divide" else scores
        if spec.mutation == "scale by length":
            scores = op("Div", scores, op("Cast<to = 1>", self.length))
        weights = op(f"Softmax<axis = {2 if spec.mutation == 'softmax over queries' else 3}>", self.masked(scores))
        if spec.mutation == "probabilities out" and not self.outputs:
            self.output("probabilities", weights, f"batch, {spec.heads}, seq, seq")
        weights = op("Mul", weights, weights) if spec.mutation == "squared weights" else weights
        context = op("Transpose<perm = [0, 2, 1, 3]>", self.product(weights, v, transposed=False))
        return self.dense(op("Reshape", context, [0, 0, -1]), self.width, self.width)

    def block(self, x, body):
        y = body(self.norm(x) if self.spec.prenorm else x)
        total = self.op("Add", y, self.op("Mul", x, 1.5) if self.spec.mutation == "scaled residual" else x)
        if self.spec.mutation in ("sum out", "captured") and not self.outputs:
            branch = f"g () => (float[batch, seq, {self.width}] r) {{ r = Neg({total}) }}"
            test = self.op("Greater", self.length, 0)
            inner = f"If<then_branch = {branch}, else_branch = {branch.replace('Neg', 'Abs')}>"
            self.output(
                "total",
                self.op(inner, test) if self.spec.mutation == "captured" else total,
                f"batch, seq, {self.width}",
            )
        return total if self.spec.prenorm else self.norm(total)

    def pool(self, x):
        op, kind = self.op, self.spec.head
        real = op("Unsqueeze", self.real, [2])
        if kind == "first":
            return op(
                "Tanh", op("MatMul", op("Gather<axis = 1>", x, 0), self.normal(self.width, self.width, scale=0.2))
            )
        if kind == "max":
            return op("ReduceMax<keepdims = 0>", op("Where", real, x, -1e4), [1])
        if kind == "unmasked mean":
            return op("ReduceMean<keepdims = 0>", x, [1])
        weights = op("Cast<to = 1>", op("Expand", real, op("Shape", x)))
        total, count = (op("ReduceSum<keepdims = 0>", y, [1]) for y in (op("Mul", x, weights), weights))
        return op("Div", total, op("Clip", count, 1e-9))

    def model(self):
        op, spec = self.op, self.spec
        mask = {"ids": "ids", "inverted": "hidden"}.get(spec.mask, "mask")
        self.real = op("Equal", mask, 0) if spec.mask == "inverted" else op("Not", op("Equal", mask, 0))
        self.length = op("Gather", op("Shape", "ids"), 1)
        positions = op("Range", 0, self.length, 1)
        self.ahead = op("Sub", positions, op("Unsqueeze", positions, [1]))
        rows = [
            op("Gather", self.normal(height, self.width), ids)
            for height, ids in ((VOCAB, "ids"), (spec.positions, positions))
        ]
        x = op("Add", *rows) if spec.prenorm else self.norm(op("Add", *rows))
        for _ in range(spec.layers):
            x = self.block(self.block(x, self.attention), self.ffn)
        x = self.norm(x) if spec.prenorm else x
        if spec.head == "tokens":
            self.output("states", x, f"batch, seq, {self.width}")
        else:
            self.output("pooled", self.pool(x), f"batch, {self.width}")
        inputs = ", ".join(f"int64[batch, seq] {name}" for name in dict.fromkeys(["ids", mask]))
        header = f'<ir_version: 10, opset_import: ["": 20]> encoder ({inputs}) => ({", ".join(self.outputs)})'
        model = onnx.parser.parse_model(header + "{" + "\n".join(self.lines) + "}")
        model.graph.initializer.extend(self.stored)
        return model
