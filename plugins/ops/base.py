"""What every fused op provides: its ONNX definition and, for a plugin, how its kernel is launched."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import onnx

DOMAIN = "trtfuse"
DOMAIN_VERSION = 1
OPSET = 23
OLDEST_ARCH = 80  # that the kernels compile for
# A kernel gets more shared memory than this only if its launcher opts in. NVIDIA does not say whether TensorRT does
# so for an embedded kernel, and other projects report that it does not, so plugins stay within it as a precaution.
DEFAULT_SHARED = 48 * 1024

# An int, or one of TensorRT's symbolic sizes. Those have + - * //, and only with the symbol on the left.
SymbolicInt = Any
Attributes = Mapping[str, Any]


@dataclass(frozen=True)
class Operand:
    """A tensor as a launch sees it. `dtype` is a NumPy name, such as "float16"."""

    shape: tuple[SymbolicInt, ...]
    dtype: str


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The engine, the CUDA driver and the interpreter all launch from this."""

    kernel: str
    grid: tuple[SymbolicInt, SymbolicInt, SymbolicInt]
    scalars: dict[str, SymbolicInt]
    constants: dict[str, Any]
    warps: int
    stages: int = 1
    registers: int | None = None  # the most that a thread may use
    max_shared: int = DEFAULT_SHARED  # only a benchmark raises it


@dataclass(frozen=True)
class FusedOp:
    """One variant of a family. Its fields choose the variant; its `attributes` are set on each node."""

    family: ClassVar[str]
    attributes: ClassVar[dict[str, type]] = {}

    @property
    def op_type(self) -> str:
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out",)

    def body(self) -> str:
        """The op's meaning, in ONNX's text syntax. It is the specification for the kernel."""
        raise NotImplementedError

    def results(self, inputs: Sequence[Operand], attrs: Attributes) -> list[Operand]:
        """The shape and type of each output."""
        raise NotImplementedError

    def function(self) -> onnx.FunctionProto:
        """The local function that a fused file carries for this op."""
        return _parse(self)


@dataclass(frozen=True)
class PluginOp(FusedOp):
    """An op with a kernel of ours. The kernel names its pointers as the op names its inputs and outputs."""

    # TensorRT copies these onto every plugin, and wants each declared.
    SELECTORS: ClassVar[dict[str, type]] = {"plugin_namespace": str, "aot": int}

    def launch(self, inputs: Sequence[Operand], attrs: Attributes, arch: int) -> Launch:
        """How to run the kernel on a GPU of compute capability `arch`, such as 90."""
        raise NotImplementedError


@functools.cache
def _parse(op: FusedOp) -> onnx.FunctionProto:
    names = [*op.attributes, *(op.SELECTORS if isinstance(op, PluginOp) else ())]
    declared = f"<{', '.join(names)}>" if names else ""
    return onnx.parser.parse_function(
        f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>\n'
        f"{op.op_type} {declared} ({', '.join(op.inputs)}) => ({', '.join(op.outputs)}) {{{op.body()}}}"
    )


def product(sizes: Iterable[SymbolicInt]) -> SymbolicInt:
    result: SymbolicInt = 1
    for size in sizes:
        result = size * result if isinstance(result, int) else result * size
    return result


def tiles(size: SymbolicInt, tile: int) -> SymbolicInt:
    return (size + (tile - 1)) // tile


def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << (size - 1).bit_length()
