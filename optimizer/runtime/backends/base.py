"""The interface between a session and a runtime. A backend gets checked inputs, in the model's own form."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ...formats.metadata import Metadata
from ...formats.profiles import Profile, covers
from ...onnx_model.cpu_runner import Arrays
from ...onnx_model.light_model import LightModel
from ..buffers import Buffer

Job = TypeVar("Job")


class Backend:
    ran: str  # "graph", "kernels" or "engine"
    on: str  # what runs it, in words
    device: int | None = None  # the GPU whose memory it can write to
    replays = False  # whether it keeps a CUDA graph for each shape, so that shapes are best rounded up
    computes_in_place = False  # whether it can write into a GPU buffer of the exact size, despite `replays`
    lends_results = False  # whether its results are views of pinned memory, which must not reach the caller
    is_slow = False
    jobs_at_once = 1  # how many `map` can run side by side
    model: LightModel | None = None  # what it runs, where verification can look at that

    def __init__(self, metadata: Metadata, profiles: list[Profile] | None = None) -> None:
        self.metadata, self.profiles = metadata, profiles or []

    def run(self, feed: Arrays, out: Mapping[str, Buffer], profile: int = 0) -> dict[str, np.ndarray]:
        """Return the outputs that are not in `out`. If it `replays`, a buffer may hold only the first rows."""
        raise NotImplementedError

    def map(
        self, work: Callable[[Job], Arrays], jobs: Sequence[Job], side_by_side: bool
    ) -> Generator[Arrays, None, None]:
        """Do independent jobs that each call `run`, one after another or `jobs_at_once` at a time. Order is kept."""
        yield from map(work, jobs)

    def close(self) -> None:
        """Free what garbage collection does not."""

    def takes(self, feed: Arrays) -> bool:
        return self._profile_for(feed) is not None

    def compute(self, feed: Arrays) -> dict[str, np.ndarray]:
        return self.run(feed, {}, self._profile_for(feed) or 0)

    def _profile_for(self, feed: Arrays) -> int | None:
        shapes = {name: value.shape for name, value in feed.items()}
        return next((index for index, profile in enumerate(self.profiles or [{}]) if covers(profile, shapes)), None)


def deliver(results: Arrays, out: Mapping[str, Buffer]) -> dict[str, np.ndarray]:
    """For a backend that cannot compute in place: copy into the buffers, and return the other outputs."""
    for name, buffer in out.items():
        buffer.fill(results[name])
    return {name: value for name, value in results.items() if name not in out}
