"""What each stage of the pipeline returns, and the next one takes.

The graph is edited in place, so pass each of these on only once. `Source` does not hold the graph and stays valid.
"""

from dataclasses import dataclass
from typing import NamedTuple

from trtfuse.passes.analysis.tokens import Tokens
from trtfuse.passes.ir.graph import Graph
from trtfuse.passes.ir.signature import Signature
from trtfuse.passes.varlen.remove_padding import CANNOT_PACK, CannotPack, Removal

from ..formats.interface import Interface
from ..formats.metadata import Metadata
from ..formats.report import KeptWide, Report
from ..onnx_model.light_model import LightModel
from ..options import Origin
from ..text.spec import TextSpec
from .pass_manager import PassManager
from .samples import Feed


@dataclass(frozen=True)
class Source:
    """The source model, and what fusing has found out about it. Verification needs nothing else."""

    model: LightModel
    earlier: Metadata | None  # if trtfuse itself wrote the source
    precision: str  # of most of its weights
    rounding: str  # the least precise type that it computes anything in
    signature: Signature
    shortest: int  # the shortest length that was probed
    token_outputs: dict[str, Tokens]  # the outputs that have a row for each token
    samples: list[Feed]  # the user's own inputs
    text: TextSpec | None
    takes_pairs: bool  # whether it scores pairs of texts
    sentences: list[Feed]  # the built-in text, if there is a tokenizer
    notes: list[str]  # for the report

    @property
    def pooling(self) -> str | None:
        return self.earlier.pooling if self.earlier else self.model.pooling

    @property
    def normalize(self) -> bool:
        return self.earlier.normalize if self.earlier else self.model.normalize

    @property
    def origin(self) -> Origin | None:
        return self.earlier.origin if self.earlier else self.model.origin

    @property
    def varlen(self) -> str:
        return self.earlier.varlen if self.earlier else "off"


@dataclass(frozen=True)
class Fused:
    """The graph with its fused ops. It is in fp32, and has the source's padding."""

    source: Source
    graph: Graph
    passes: PassManager
    interface: Interface
    counts: dict[str, int]
    packable: Removal | CannotPack | None  # whether the inputs can be packed. None if padding is removed already.

    @property
    def varlen_applies(self) -> bool:
        return not isinstance(self.packable, CannotPack)

    @property
    def obstacle(self) -> str | None:
        """Why the inputs cannot be packed, if they cannot."""
        return None if self.varlen_applies else str(self.packable).removeprefix(CANNOT_PACK)

    @property
    def packs_by_default(self) -> bool:
        """Whether varlen "auto" packs it. A model that mixes rows is never split or batched, so it gains little."""
        return isinstance(self.packable, Removal) and not self.packable.mixes_rows


@dataclass(frozen=True)
class Unpadded:
    """The graph after padding removal, if any was asked for."""

    fused: Fused
    varlen: str
    interface: Interface


class Peaks(NamedTuple):
    """What was measured for fp16. With it, the same graph can be narrowed again without measuring."""

    too_large: dict[str, float]  # by tensor name
    measured_on: str | None  # None if nothing was measured


@dataclass(frozen=True)
class Narrowed:
    """The graph in its final precision."""

    unpadded: Unpadded
    precision: str
    kept_wide: list[KeptWide]
    peaks: Peaks


@dataclass(frozen=True)
class Compiled:
    """The finished model, not yet verified."""

    source: Source
    graph: Graph
    model: LightModel
    metadata: Metadata
    report: Report
    peaks: Peaks
    suits_packed_attention: bool  # whether `finish` would give another model with `packed_attention`
