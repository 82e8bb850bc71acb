"""Time contenders beside each other on the GPU. One that is missing or fails does not stop the rest."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks.gpu.tables import OURS
from trtfuse.errors import one_line

Call = Callable[[], Any]
_ROUNDS = 15


def race(makers: Mapping[str, Callable[[], Call]], device: str, repeats: int = 10) -> dict[str, Any]:
    """Median microseconds for one call, from CUDA graphs of `repeats` calls replayed in turn. On the CPU, None."""
    replays, failed = {}, {}
    for name, make in makers.items():
        try:
            call = make()
            call()
            replays[name] = _captured(call, repeats) if device == "cuda" else call
        except Exception as error:  # a peer may raise anything
            failed[name] = f"{type(error).__name__}: {one_line(error, 200)}"
    if device != "cuda":
        return {"microseconds": dict.fromkeys(replays), "failed": failed}
    times: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(_ROUNDS):
        for name, replay in replays.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            replay()  # keeps the GPU busy while the next launch is queued
            start.record()
            replay()
            end.record()
            end.synchronize()
            times[name].append(1e3 * start.elapsed_time(end) / repeats)
    return {"microseconds": {name: statistics.median(own) for name, own in times.items()}, "failed": failed}


def _captured(call: Call, repeats: int) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return lambda keeps_its_tensors=call: graph.replay()  # type: ignore[misc]


def speedup(row: Mapping[str, Any], over: tuple[str, ...] = ()) -> float | None:
    """Ours against the fastest of `over`, or of all the others. None if either side has no time."""
    times = {name: time for name, time in row["microseconds"].items() if time}
    others = [time for name, time in times.items() if name != OURS and (not over or name in over)]
    return min(others) / times[OURS] if others and OURS in times else None


def compiled(function: Any, device: str) -> Any:
    return torch.compile(function, dynamic=False, backend="inductor" if device == "cuda" else "eager")
