"""A child process that answers requests one at a time, for work that must not share the caller's process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtfuse.errors import Error, one_line


class WorkerFailed(Error):
    """The child died, or raised an exception other than `Error`."""


class Worker:
    """The parent's side. `command` must start a program that calls `serve`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the child)
        self._child = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr
        )

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, *request: object) -> Any:
        """Return what the child's handler returns for these arguments, or raise the `Error` that it raises."""
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()
            reply = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerFailed(self._cause_of_death()) from None
        except BaseException:  # otherwise the pending reply would be read as the next one
            self.stop()
            raise
        if isinstance(reply, Error):
            raise reply
        return reply

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
        for stream in filter(None, (self._child.stdin, self._child.stdout, self._stderr)):
            with contextlib.suppress(OSError):  # closing flushes, and nobody reads any more
                stream.close()

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self._stderr.seek(0)
        last_words = self._stderr.read().decode(errors="replace").strip().splitlines()[-2:]
        self.stop()
        status = self._child.returncode
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ": ".join([f"its process died ({how})", *map(one_line, last_words)])


def serve(handler: Callable[..., object]) -> None:
    """The child's side: answer requests with `handler` until the parent exits."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print must not mix with the replies
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            reply = handler(*request)
        except Error as error:
            reply = error
        except Exception as error:
            reply = WorkerFailed(f"{type(error).__name__}: {one_line(error)}")
        pickle.dump(reply, replies)
        replies.flush()
