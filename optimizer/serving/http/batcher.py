"""Fill each batch with the rows of all waiting requests, up to a budget of tokens.

There is no timer. A batch starts as soon as the model is free, with whatever has come meanwhile. Requests give a row
each in turn, so a small one is in the next batch however many rows a large one has left.
"""

import asyncio
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...text.tokenizing import Tokens
from ..batching import run_together
from .metrics import Metrics

# As `TextRunner.each_row`: from the names of outputs and the rows, each row's index and its own part of each output.
RunRows = Callable[[Sequence[str], Sequence[Tokens]], Generator[tuple[int, list[np.ndarray]], None, None]]


@dataclass(eq=False)
class _Job:
    """The rows of one request."""

    rows: Sequence[Tokens]
    outputs: Sequence[str]
    decode: Callable[..., Any]
    future: asyncio.Future[None]
    waiting: deque[int]  # the rows that are in no batch yet
    results: dict[int, Any] = field(default_factory=dict)
    started: float | None = None
    error: BaseException | None = None


class _Part(NamedTuple):
    """The rows that one job has in a batch."""

    job: _Job
    indices: list[int]


class Batcher:
    def __init__(self, run_rows: RunRows, most_tokens: int, most_rows: int | None, metrics: Metrics) -> None:
        """A row of more than `most_tokens` runs alone."""
        self._run_rows, self._metrics = run_rows, metrics
        self.most_tokens, self._most_rows = most_tokens, most_rows
        self._turns: deque[_Job] = deque()  # those that have rows waiting
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        self._thread.start()

    @property
    def waiting_rows(self) -> int:
        with self._changed:
            return sum(len(job.waiting) for job in self._turns)

    async def run(self, outputs: Sequence[str], rows: Sequence[Tokens], decode: Callable[..., Any]) -> list[Any]:
        """What `decode` makes of each row's index and its own part of each output. Cancelling drops those that wait.

        `decode` runs in the batcher's thread. What it returns must not be a view, which would keep the whole batch.
        """
        if not rows:
            return []
        # Like lengths share a batch, for a model that pads.
        shortest_first = deque(sorted(range(len(rows)), key=lambda index: len(rows[index].ids)))
        job = _Job(rows, outputs, decode, asyncio.get_running_loop().create_future(), shortest_first)
        queued = time.perf_counter()
        with self._changed:
            self._turns.append(job)
            self._changed.notify()
        try:
            await job.future
        finally:
            self._drop(job)
        if job.error:
            raise job.error
        assert job.started is not None
        self._metrics.waiting.observe(job.started - queued)
        self._metrics.running.observe(time.perf_counter() - job.started)
        return [job.results[index] for index in range(len(rows))]

    def close(self) -> None:
        """Returns when the current batch has ended."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join()

    def _drop(self, job: _Job) -> None:
        with self._changed:
            if job.waiting:
                job.waiting.clear()
                self._turns.remove(job)

    def _work(self) -> None:
        while self._run_next_batch():
            pass

    def _run_next_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._turns or self._is_closed)
            if self._is_closed:
                return False
            parts = self._next_batch()
        try:
            answers: dict[int, Any] = run_together(dict(enumerate(parts)), self._run_as_batch)
        except BaseException as error:  # such as a fault of the device. The thread must live on, to answer.
            answers = dict.fromkeys(range(len(parts)), error)
        for number, part in enumerate(parts):
            self._record(part, answers[number])
        ended = [job for job, _ in parts if job.error or len(job.results) == len(job.rows)]
        if ended:
            with contextlib.suppress(RuntimeError):  # the loop has closed, after a second Ctrl-C
                ended[0].future.get_loop().call_soon_threadsafe(_wake, ended)
        return True

    def _next_batch(self) -> list[_Part]:
        """It stops at the first row that has no room, which shorter ones could otherwise pass for ever."""
        taken: dict[_Job, list[int]] = {}
        rows = tokens = 0
        while self._turns and rows != self._most_rows:
            job = self._turns[0]
            length = len(job.rows[job.waiting[0]].ids)
            if rows and tokens + length > self.most_tokens:
                break
            taken.setdefault(job, []).append(job.waiting.popleft())
            job.started = job.started or time.perf_counter()
            rows, tokens = rows + 1, tokens + length
            if job.waiting:
                self._turns.rotate(-1)
            else:
                self._turns.popleft()
        self._metrics.batch_size.observe(rows)
        self._metrics.batch_tokens.observe(tokens)
        return list(itertools.starmap(_Part, taken.items()))

    def _run_as_batch(self, parts: list[_Part]) -> list[list[dict[str, np.ndarray]]]:
        """For each row of each part, its outputs."""
        outputs = list({name for job, _ in parts for name in job.outputs})
        rows = [job.rows[index] for job, indices in parts for index in indices]
        found = dict(self._run_rows(outputs, rows))
        in_order = (dict(zip(outputs, found[index])) for index in range(len(rows)))
        return [[next(in_order) for _ in indices] for _, indices in parts]

    def _record(self, part: _Part, answer: list[dict[str, np.ndarray]] | BaseException) -> None:
        job = part.job
        if isinstance(answer, BaseException):
            job.error = answer
        else:
            try:
                for index, outputs in zip(part.indices, answer):
                    job.results[index] = job.decode(index, *(outputs[name] for name in job.outputs))
            except BaseException as error:
                job.error = error
        if job.error:
            self._drop(job)


def _wake(jobs: Sequence[_Job]) -> None:
    for job in jobs:
        if not job.future.done():
            job.future.set_result(None)
