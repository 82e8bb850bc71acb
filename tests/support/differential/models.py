"""A seed's model: a small encoder with a random mask, norms, shape arithmetic and head, and the inputs to try it on."""

import numpy as np
import onnx
from onnx import helper

from tests.support.compare import run
from tests.support.encoders import VOCAB, Builder, Spec

from . import masks, norms
from .heads import Output, head
from .sizes import size

LONGEST = 1200
# Rows, columns, the most tokens in a row, and the layout
BATCHES = [
    (1, 1, 1, "right"),
    (33, 1, 1, "right"),
    (33, 6, 6, "right"),
    (70, 4, 4, "right"),
    (6, 21, 3, "right"),
    (6, 41, 41, "left"),
    (6, 37, 37, "holes"),
    (1, 513, 513, "right"),
    (2, 1100, 1100, "right"),
]


class RandomModel(Builder):
    """With `nudged`, it is the same model, except at padded queries that see no key. Those have no defined result."""

    def __init__(self, seed, nudged=False):
        self.dice, self.nudged, self.notes = np.random.default_rng([23, seed]), nudged, []
        super().__init__(Spec(heads=2, head_size=8, prenorm=self.chance(0.3, "prenorm")))
        self.seed, self.band, self.scores = seed, "all", None
        self.inputs, self.results = {"ids": "int64[batch, seq]"}, {}
        self.replaces_unknown_ids = self.chance(0.1, "unknown ids are replaced")
        self.proto = self.model()

    def pick(self, options):
        return list(options)[self.dice.integers(len(options))]

    def choose(self, what, options):
        """As `pick`, and the choice is part of the model's description."""
        chosen = self.pick(options)
        self.notes.append(f"{what}: {chosen}")
        return chosen

    def chance(self, probability, note=None):
        happens = bool(self.dice.random() < probability)
        self.notes += [note] if happens and note else []
        return happens

    def floats(self, x):
        return self.op("Cast<to = 1>", x)

    def top(self, x, k, axis):
        """TopK's values and indices."""
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name}, {name}_at = TopK<axis = {axis}>({x}, {k})")
        return name, f"{name}_at"

    def by_id(self):
        return self.op("Gather", self.normal(VOCAB, self.width, scale=8), self.known_ids)

    def norm(self, x):
        return norms.norm(self, x) if self.chance(0.3) else super().norm(x)

    def ffn(self, x):
        return self.dense(norms.activation(self, self.dense(x, self.width, self.width)), self.width, self.width)

    def masked(self, scores):
        return masks.masked(self, scores, self.seen)

    def attention(self, x):
        op, y = self.op, super().attention(x)
        if not self.nudged:
            return y
        sees = op("Squeeze", op("ReduceMax<keepdims = 0>", self.floats(self.seen), [3]), [1])
        is_undefined = op("And", op("Equal", sees, 0.0), op("Not", self.real))
        return op("Add", y, op("Mul", op("Unsqueeze", self.floats(is_undefined), [2]), np.arange(self.width) - 8.0))

    def embeddings(self):
        op = self.op
        x = op("Gather", self.normal(VOCAB, self.width), self.known_ids)
        positions = {
            "none": lambda: None,
            "columns": lambda: self.columns,
            "counted": lambda: op("CumSum", op("Cast<to = 7>", self.real), 1),
            "wrapped": lambda: op("Mod", self.columns, self.pick([16, 512])),
            "capped": lambda: op("Min", self.columns, size(self, 1)),
        }
        if at := positions[self.choose("positions", [*positions, "none", "columns", "columns"])]():
            x = op("Add", x, op("Gather", self.normal(LONGEST + 1, self.width), at))
        if self.chance(0.15, "features of each token"):
            self.inputs["token_features"] = f"float[batch, seq, {self.width}]"
            x = op("Add", x, norms.norm(self, "token_features"))
        return x

    def model(self):
        op = self.op
        if self.chance(0.25, "padding by id"):
            self.real = op("Not", op("Equal", "ids", 0))
        else:
            self.inputs["mask"], self.real = "int64[batch, seq]", op("Cast<to = 9>", "mask")
        self.known_ids = op("Where", op("Less", "ids", VOCAB), "ids", 1) if self.replaces_unknown_ids else "ids"
        self.sizes = [op("Gather", op("Shape", "ids"), axis) for axis in (0, 1)]
        self.columns = op("Range", 0, self.sizes[1], 1)
        self.ahead = op("Sub", self.columns, op("Unsqueeze", self.columns, [1]))
        self.seen = masks.visible(self)
        x = self.embeddings()
        self.results["out"] = head(self, self.block(self.block(x, self.attention), self.ffn))
        if self.chance(0.4, "features of each row"):
            self.inputs["features"] = f"float[batch, {self.width}]"
            y = norms.norm(self, "features") if self.chance(0.75) else self.ffn("features")
            self.results["side"] = Output(y)
        return self._parsed()

    def _parsed(self):
        tensors = {name: output.tensor for name, output in self.results.items()}
        tensors |= {"scores": self.scores} if self.nudged and self.scores else {}
        body = "\n".join([*self.lines, *(f"{name} = Identity({tensor})" for name, tensor in tensors.items())])
        inputs = ", ".join(f"{kind} {name}" for name, kind in self.inputs.items())
        header = f'<ir_version: 10, opset_import: ["": 20]> random ({inputs}) => ({", ".join(tensors)})'
        model = onnx.parser.parse_model(f"{header} {{{body}}}")
        model.graph.initializer.extend(self.stored)
        for info, value in zip(model.graph.output, run(model, self.feed(3, 7, 7, "right")[0]).values()):
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            info.CopyFrom(helper.make_tensor_value_info(info.name, kind, [None] * value.ndim))
        return model

    def feed(self, rows, columns, most, layout):
        """The inputs, and which tokens are real. Some rows of features are zeros, and some have one huge value."""
        rng = np.random.default_rng([self.seed, rows, columns])
        lengths = rng.integers(1, most + 1, rows)
        lengths[-1], lengths[0] = 1, most
        real = np.arange(columns) < lengths[:, None]
        if layout == "holes":
            real[:, 1:] &= rng.random((rows, columns - 1)) > 0.2
        real = real[:, ::-1] if layout == "left" else real
        given = {"ids": rng.integers(1, VOCAB + 9 * self.replaces_unknown_ids, real.shape) * real}
        given["mask"] = real.astype(np.int64)
        for name, shape in (("features", (rows,)), ("token_features", real.shape)):
            features = rng.normal(size=(np.prod(shape), self.width)).astype(np.float32)
            features[1::4] = 0
            features[2::8, 3], features[6::8, 5] = 3e2, 1e6
            given[name] = features.reshape(*shape, -1)
        return {name: given[name] for name in self.inputs}, real
