"""Run passes one at a time: log each, record what it did, and dump the graph after it on request."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from trtfuse.passes.analysis.tokens import Tokens
from trtfuse.passes.ir.declined import Declined
from trtfuse.passes.ir.graph import Graph

from ..errors import Unsupported
from ..files import PathLike
from ..formats.report import PassRecord
from ..onnx_model.light_model import LightModel
from ..options import UserPass
from .emit import export
from .user_passes import run_user_pass

logger = logging.getLogger(__name__)
_T = TypeVar("_T")


@dataclass(frozen=True)
class PassManager:
    source: LightModel
    dump: PathLike | None
    token_outputs: dict[str, Tokens] = field(default_factory=dict)  # needed to dump a graph after it is packed
    records: list[PassRecord] = field(default_factory=list)

    def run(self, graph: Graph, name: str, step: Callable[[Graph], _T]) -> _T:
        before, missed, start = len(graph.nodes()), len(graph.missed), time.perf_counter()
        logger.debug("starting pass %s", name)
        try:
            result = step(graph)
        except Declined as declined:
            raise Unsupported(f"pass {name} cannot go on: {declined}") from None
        graph.remove_dead_nodes()
        self._record(graph, PassRecord(name, before, len(graph.nodes()), len(graph.missed) - missed), start)
        return result

    def run_user_passes(self, graph: Graph, passes: Sequence[UserPass]) -> Graph:
        """Returns the graph to continue with, since a user's pass invalidates the old one."""
        for user_pass in passes:
            before, start = len(graph.nodes()), time.perf_counter()
            graph = run_user_pass(graph, user_pass)
            self._record(
                graph, PassRecord(getattr(user_pass, "__name__", "user"), before, len(graph.nodes()), 0), start
            )
        return graph

    def _record(self, graph: Graph, record: PassRecord, start: float) -> None:
        seconds = time.perf_counter() - start
        logger.info("pass %s: %d nodes to %d, in %.2f s", record.name, record.nodes_before, record.nodes_after, seconds)
        self.records.append(record)
        if self.dump is not None:
            path = Path(self.dump) / f"{len(self.records):02}-{record.name.strip('<>')}.onnx"
            export(graph, self.source, self.token_outputs).save(path)
