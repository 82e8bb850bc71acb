"""One-layer encoders whose mask or head a test writes itself, and inputs for them that trtfuse never sees."""

import numpy as np
import onnx

import trtfuse
from tests.support.compare import run
from tests.support.encoders import VOCAB, Builder, Spec

LONGEST = 160
WIDTH = 16
TYPES = {
    "ids": "int64[batch, seq]",
    "mask": "int64[batch, seq]",
    "flags": "int64[batch, seq]",
    "segments": "int64[batch, seq]",
    "positions": "int64[batch, seq]",
    "weights": "float[batch, seq]",
    "switch": "bool[1]",
    "side": "int64[batch, 1]",
    "task": "int64",
}


class Custom(Builder):
    """`visible(m)` gives what broadcasts to bool [batch, 1, queries, keys], and `head(m, x)` the output."""

    def __init__(self, visible=None, head=None, bias=None, positions=LONGEST):
        super().__init__(Spec(heads=2, head_size=WIDTH // 2, positions=positions))
        self.visible, self.head, self.bias = visible or (lambda m: m.keys(m.real)), head or (lambda m, x: x), bias

    def keys(self, by_token):
        return self.op("Unsqueeze", by_token, [1, 2])

    def queries(self, by_token):
        return self.op("Unsqueeze", by_token, [1, 3])

    def is_set(self, name):
        return self.op("Cast<to = 9>", name)

    def near(self, reach, ahead=None):
        return self.op("LessOrEqual", self.op("Abs", ahead or self.ahead), reach)

    def floats(self, x):
        return self.op("Cast<to = 1>", x)

    def weighted(self, x):
        """x times the mask."""
        return self.op("Mul", x, self.op("Unsqueeze", self.floats("mask"), [2]))

    def logits(self, x):
        """[batch, seq]"""
        return self.op("Squeeze", self.dense(x, WIDTH, 1), [2])

    def at(self, x, columns):
        """One token of each row, through a flat index as TorchScript writes it."""
        rows = self.op("Mul", self.op("Range", 0, self.rows, 1), self.length)
        return self.op("Gather", self.op("Reshape", x, [-1, WIDTH]), self.op("Add", rows, columns))

    def masked(self, scores):
        scores = self.op("Add", scores, self.bias(self)) if self.bias else scores
        return self.op("Add", scores, self.op("Where", self.visible(self), 0.0, float(np.finfo("f").min)))

    def model(self):
        op = self.op
        self.real, self.rows = self.is_set("mask"), op("Gather", op("Shape", "ids"), 0)
        self.length = op("Gather", op("Shape", "ids"), 1)
        self.columns = op("Range", 0, self.length, 1)
        self.ahead = op("Sub", self.columns, op("Unsqueeze", self.columns, [1]))
        x = op("Gather", self.normal(VOCAB, WIDTH), "ids")
        if self.spec.positions:
            x = op("Add", x, op("Gather", self.normal(self.spec.positions, WIDTH), self.columns))
        self.lines.append(f"out = Identity({self.head(self, self.block(self.norm(x), self.attention))})")
        text = "\n".join(self.lines)
        words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
        inputs = ", ".join(f"{kind} {name}" for name, kind in TYPES.items() if name in words)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> m ({inputs}) => (out) {{{text}}}')
        model.graph.initializer.extend(self.stored)
        model.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output[0])
        return model


def custom(**parts):
    return Custom(**parts).model()


def unseen_inputs(model, seed=0, batch=3, seq=150, padding="right"):
    rng = np.random.default_rng([7, seed])
    real = np.arange(seq) < np.array([seq, *rng.integers(2, seq, batch - 1)])[:, None]
    if padding == "holes":
        real[:, 1:] &= rng.random((batch, seq - 1)) > 0.2
    real = real[:, ::-1] if padding == "left" else real
    given = {
        "ids": rng.integers(1, VOCAB, real.shape) * real,
        "mask": real.astype(np.int64),
        "flags": (rng.random(real.shape) < 0.3).astype(np.int64),
        "segments": np.cumsum(rng.random(real.shape) < 0.05, 1),
        "positions": np.cumsum(rng.integers(1, 4, real.shape), 1),
        "weights": rng.uniform(0.5, 4, real.shape).astype("f"),
        "switch": np.array([seed % 2 == 0]),
        "side": rng.integers(0, 4, (batch, 1)),
        "task": np.array(seed % 5),
    }
    return {info.name: given[info.name] for info in model.graph.input}, real


def assert_right(source, result, inputs, real, whole=False):
    """Through `load`. With `whole`, padded positions are compared too."""
    want, got = run(source, inputs)["out"], trtfuse.load(result).run(inputs)["out"]
    assert got.shape == want.shape
    if want.shape[:2] == real.shape and not whole:
        want, got = want[real], got[real]
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * abs(want[abs(want) < 1e3]).max())


def attention_of(result):
    """The op type and the band of the first fused attention."""
    node = next(node for node in result.model.graph.node if node.op_type.startswith("FusedAttention"))
    attrs = {attribute.name: attribute.i for attribute in node.attribute}
    return node.op_type, attrs["before"], attrs["after"]
