"""Hold a model at its run and make it fail, so that no test of a server depends on timing."""

import itertools
import threading

from tests.support.servers.client import WAIT


class Gate:
    """Stands in for a function, and is open at first. `calls` has what `note` makes of each call's arguments."""

    def __init__(self, work, note):
        self._work, self._note = work, note
        self._open, self._reached = threading.Event(), threading.Event()
        self.calls, self.error = [], None  # the error is raised in place of the work
        self.open()

    def __call__(self, *arguments):
        self.calls.append(self._note(*arguments))
        self._reached.set()
        assert self._open.wait(WAIT)
        if self.error:
            raise self.error
        return self._work(*arguments)

    def hold(self, start):
        """Closes, and returns what `start` returns once that has led to a call."""
        self._open.clear()
        self._reached.clear()
        started = start()
        assert self._reached.wait(WAIT)
        return started

    def open(self):
        self._open.set()


def rows_fed(feed, *_):
    """The ids of each sequence, for a gate at a packed backend's `run`."""
    return [feed["input_ids"][start:stop].tolist() for start, stop in itertools.pairwise(feed["cu_seqlens"])]
