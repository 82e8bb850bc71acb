"""What a user may ask for, checked once."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from .errors import Error
from .files import PathLike

Precision = Literal["fp32", "fp16", "bf16"]
Varlen = Literal["off", "inside", "packed"]
Target = Literal["plugin", "native"]
BuildTarget = Literal["plugin", "native", "fastest"]
Runtime = Literal["onnxruntime", "kernels", "tensorrt"]
UserPass = Callable[[Any], object]  # of a gs.Graph


def require_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise Error(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def _several(given: Any) -> tuple[Any, ...]:
    """One name, pattern or pass stands for a list of it."""
    return (given,) if isinstance(given, str) or callable(given) else tuple(given or ())


@dataclass(frozen=True)
class Options:
    precision: str | None = None  # None keeps the source's
    varlen: str = "off"
    target: str = "plugin"
    longest: int = 0  # the longest sequence that the user wants to run, if they said
    jit: bool = False
    samples: PathLike | None = None
    keep_fp32: Collection[str] = ()
    skip: Collection[str] = ()
    before: Sequence[UserPass] = ()
    after: Sequence[UserPass] = ()
    dump: PathLike | None = None
    packed_attention: bool = False  # lower to TensorRT's own op for it, where that suits

    def __post_init__(self) -> None:
        for name in ("keep_fp32", "skip", "before", "after"):
            object.__setattr__(self, name, _several(getattr(self, name)))
        if self.precision is not None:
            require_choice("precision", self.precision, Precision)
        require_choice("varlen", self.varlen, Varlen)
        require_choice("target", self.target, Target)
        if self.jit and self.target != "plugin":
            raise Error("jit chooses the form of the plugins, so it needs the plugin target")


Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all (0 if unknown)


def silent(what: str, done: int, total: int) -> None:
    """The Progress that shows nothing."""
