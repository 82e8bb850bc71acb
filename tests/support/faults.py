"""Seeded faults to plant in a result, and whether one changes an output on inputs that verification never sees."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import trtfuse
from tests.support.compare import runner
from tests.support.custom_encoders import WIDTH, custom, unseen_inputs
from trtfuse.onnx_model.cpu_runner import GraphRunner
from trtfuse.onnx_model.light_model import lighten
from trtfuse.verification.tolerance import TOLERANCE


def _global_tokens(m):
    is_global = m.op("Or", m.is_set("flags"), m.op("Equal", "ids", 31))
    return m.op("And", m.keys(m.real), m.op("Or", m.near(8), m.keys(is_global)))


def _mean(m, x):
    return m.op(
        "Div", m.op("ReduceSum", m.weighted(x), [1]), m.op("Unsqueeze", m.op("ReduceSum", m.floats("mask"), [1]), [2])
    )


SOURCES = [
    {"visible": lambda m: m.op("And", m.keys(m.real), m.near(100))},
    {"visible": _global_tokens, "head": lambda m, x: m.op("Where", m.real, m.logits(x), -1e4)},
    {"visible": lambda m: m.op("And", m.keys(m.real), m.op("Or", "switch", m.near(20))), "head": _mean},
    {"head": lambda m, x: m.op("Add", m.op("Gather<axis = 1>", x, [0]), m.op("Gather", m.normal(4, WIDTH), "side"))},
]


def _change_attribute(model, rng, name, change):
    found = [a for node in model.graph.node for a in node.attribute if a.name == name and max(a.i, a.f) > 0]
    if found:
        attribute = found[rng.integers(len(found))]
        attribute.CopyFrom(helper.make_attribute(name, change(helper.get_attribute_value(attribute))))


def _weight(model, rng):
    weights = [tensor for tensor in model.graph.initializer if np.prod(tensor.dims) >= WIDTH]
    tensor = weights[rng.integers(len(weights))]
    values = numpy_helper.to_array(tensor).copy()
    values.flat[rng.integers(values.size)] += 10 ** rng.uniform(-3, 1)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _scale(model, rng):
    _change_attribute(model, rng, "scale", lambda scale: scale * (1 + 10 ** rng.uniform(-4, 0)))


def _epsilon(model, rng):
    _change_attribute(model, rng, "epsilon", lambda epsilon: epsilon * 10 ** rng.uniform(0, 3))


def _window(model, rng):
    (node,) = [node for node in model.graph.node if node.op_type.startswith("FusedAttention")]
    name = rng.choice(["before", "after"])
    side = next(attribute for attribute in node.attribute if attribute.name == name)
    side.i = side.i + rng.choice([-20, -1, 1, 20]) if side.i > 0 else rng.integers(1, 150)


def _replace_input(model, name, step):
    """Make the readers of an input's values read zeros, or ones, that are computed from it."""
    for node in model.graph.node:
        if node.op_type != "Shape":
            node.input[:] = [f"{name}/lost" if read == name else read for read in node.input]
    to = next(info.type.tensor_type.elem_type for info in model.graph.input if info.name == name)
    lines = f"{name}_int = Cast<to = 7>({name})", f"{name}_same = {step}({name}_int, {name}_int)"
    nodes = [*map(onnx.parser.parse_node, lines), helper.make_node("Cast", [f"{name}_same"], [f"{name}/lost"], to=to)]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)


def _dropped_mask(model, rng):
    _replace_input(model, "mask", "Equal")


def _dropped_input(model, rng):
    _replace_input(model, model.graph.input[-1].name, rng.choice(["Equal", "Less"]))


FAULTS = {
    "weight": _weight,
    "scale": _scale,
    "window": _window,
    "epsilon": _epsilon,
    "dropped mask": _dropped_mask,
    "dropped input": _dropped_input,
}


class Planter:
    def __init__(self, precision):
        self.tolerance = TOLERANCE[precision]
        self.sources = [custom(**parts) for parts in SOURCES]
        self.source_runners = [runner(source) for source in self.sources]
        self.results = [trtfuse.optimize(source, precision).model for source in self.sources]

    def plant(self, kind, seed):
        """The error that the fault causes, as a multiple of the tolerance, and whether verification catches it."""
        source, result = self.sources[seed % len(SOURCES)], onnx.ModelProto()
        result.CopyFrom(self.results[seed % len(SOURCES)])
        FAULTS[kind](result, np.random.default_rng(seed))
        run_source, run_result = self.source_runners[seed % len(SOURCES)], GraphRunner(lighten(result)).run
        errors = []
        for turn, (seq, padding) in enumerate([(160, "right"), (70, "holes"), (12, "right"), (30, "right")]):
            inputs, real = unseen_inputs(source, turn, 4, seq, padding)
            want, got = run_source(inputs)["out"], run_result(inputs)["out"]
            if want.shape[:2] == real.shape:
                want, got = want[real], got[real]
            errors.append(abs(got - want).max() / abs(want).max() / self.tolerance)
        try:
            trtfuse.verify(source, result)
        except trtfuse.CheckFailed:
            return max(errors), True
        return max(errors), False
