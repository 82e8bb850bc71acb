"""NVIDIA's own Python plugin layer, from `tensorrt-lean`, with stand-ins for the builder's half of it."""

import enum
import importlib
import operator
import sys
from types import SimpleNamespace


def install():
    """Changes the process for good, so it is called in a child."""
    trt = importlib.import_module("tensorrt_lean")
    sys.modules["tensorrt"] = trt
    trt.TensorFormat = getattr(trt, "TensorFormat", None) or enum.Enum("TensorFormat", "LINEAR")
    trt.ITensor = getattr(trt, "ITensor", type("ITensor", (), {}))
    sys.modules["tensorrt.plugin"] = importlib.import_module("tensorrt_lean.plugin")
    # These have no constructor outside a build, or take only what the builder made.
    tensors = importlib.import_module("tensorrt_lean_bindings.plugin._tensor")
    tensors.SymExprImpl = lambda symbol: symbol._expr
    trt.IDimensionExpr, trt.DimsExprs = Size, lambda rank: [None] * rank
    trt.DynamicPluginTensorDesc, trt.PluginTensorDesc = Described, SimpleNamespace
    return trt


class Size:
    """A symbolic size that remembers its value."""

    def __init__(self, value, is_static=True):
        self.value, self.is_static = value, is_static

    def is_constant(self):
        return self.is_static

    def get_constant_value(self):
        assert self.is_static
        return self.value


class Expressions:
    constant = Size

    def operation(self, kind, a, b):
        apply = {"SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv}
        return Size(apply[kind.name](a.value, b.value), a.is_static and b.is_static)


class Described:
    def __init__(self, dims, dtype):
        self.desc = SimpleNamespace(dims=dims, type=dtype, format=0, scale=1.0)


class Scalars(dict):
    nbSymExprs = 0
