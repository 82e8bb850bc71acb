"""Keep the batch full with the texts of every caller.

There is no thread of its own. One of the waiting callers runs the steps for all, until its own texts are done.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from ...errors import Error, InvalidInput, RunFailed
from .batch import Batch, Job, tokens_needed
from .steps import Steps


class Scheduler:
    def __init__(self, runner: Steps, budget: int) -> None:
        self._runner, self._budget = runner, budget
        self._batch = Batch(runner, budget)
        self._waiting: deque[deque[Job]] = deque()  # for each call. They take turns, so a long one holds up no other.
        self._changed = threading.Condition()
        self._is_stepping = self._is_closed = False
        self.on_failure: Callable[[Error], None] | None = None  # hears of a failed step that nobody waits for too

    def run(self, jobs: Sequence[Job], on_progress: Callable[[int], None] | None = None) -> None:
        """Return when each job is done or has its `error`. `on_progress` gets the number that are."""
        for job in jobs:
            self._require_room(job)
        undone = list(jobs)
        with self._changed:
            self._waiting.append(deque(jobs))
        try:
            while undone:
                self._until(lambda: any(job.is_done for job in undone))
                undone[:] = [job for job in undone if not job.is_done]
                if on_progress:
                    on_progress(len(jobs) - len(undone))
        finally:
            for job in undone:  # as after Ctrl-C
                job.is_done = True

    def close(self) -> None:
        """The texts that are not done yet fail, once the current step has ended."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._is_stepping)
            self._fail([*self._batch.jobs, *(job for call in self._waiting for job in call)], _closed())
            self._runner.close()
            self._changed.notify_all()

    def _require_room(self, job: Job) -> None:
        if (needed := tokens_needed(len(job.source), job.most_slots)) > self._budget:
            what = f"a text of {len(job.source)} tokens with {job.search.width} beams of {job.search.most_steps} steps"
            advice = "ask for fewer beams or new tokens, or load the model with more cache_tokens"
            raise InvalidInput(f"{what} needs a cache of {needed} tokens, and the limit is {self._budget}; {advice}")

    def _until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition() or not self._is_stepping)
            if condition():
                return
            if self._is_closed:
                raise _closed()
            self._is_stepping = True
        try:
            self._step_until_a_text_leaves()
        finally:
            with self._changed:
                self._is_stepping = False
                self._changed.notify_all()

    def _step_until_a_text_leaves(self) -> None:
        batch, joining = self._batch, []
        try:
            while not self._is_closed:
                if joining := self._next_jobs():
                    batch.add(joining)
                if not batch.jobs or batch.step():
                    return
        except BaseException as error:  # the batch may be half updated
            failure = error if isinstance(error, Error) else RunFailed(f"a step was cut off by {type(error).__name__}")
            self._fail([*batch.jobs, *joining], failure)
            if self.on_failure:
                self.on_failure(failure)
            if failure is not error:
                raise

    def _fail(self, jobs: Sequence[Job], error: Error) -> None:
        """And start an empty batch."""
        for job in jobs:
            if not job.is_done:
                job.error, job.is_done = error, True
        self._batch = Batch(self._runner, self._budget)

    def _next_jobs(self) -> list[Job]:
        """It stops at the first that has no room, which smaller ones could otherwise pass for ever."""
        jobs: list[Job] = []
        with self._changed:
            while self._waiting:
                call = self._waiting[0]
                if not call or call[0].is_done:
                    self._waiting.popleft()
                elif self._batch.has_room_for([*jobs, call[0]]):
                    jobs.append(call.popleft())
                    self._waiting.rotate(-1)
                else:
                    break
        return jobs


def _closed() -> Error:
    return Error("the session is closed")
