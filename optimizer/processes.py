"""A child process that answers requests one at a time, for work that must not share the caller's process.

Requests and replies are pickled, and go through the child's stdin and stdout. `multiprocessing` is not used, since it
would import the user's script again.
"""

import contextlib
import logging
import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, Self

from .errors import Error, one_line

logger = logging.getLogger(__name__)

_to_parent: BinaryIO  # set by `serve`
_sending = threading.Lock()


class WorkerFailed(Error):
    """The child died, or raised an exception other than `Error`."""


def child_command(handler: str) -> list[str]:
    """The command of a child that answers with `handler`, a "module:function" which this process need not import."""
    return [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({handler!r})"]


class Worker:
    """The parent's side. `command` must start a program that calls `serve`, and `variables` add to its environment."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        self.death: str | None = None  # how the child ended, if it did so before it answered
        self.last_words = ""  # the end of what it printed, once it is stopped
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the child)
        pipe, environment = subprocess.PIPE, {**os.environ, **(variables or {})}
        self._child: Any = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=self._log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, *request: object, **listeners: Callable[..., object]) -> Any:
        """Return what the child's handler returns for `request`, or raise the `Error` that it raises.

        Meanwhile, each `notify(event, ...)` in the child calls the listener named `event`.
        """
        try:
            with contextlib.suppress(OSError):  # if the child has died, `_receive` says how
                pickle.dump(pickle.dumps(request), self._child.stdin)
                self._child.stdin.flush()
            event, values = self._receive()
            while event != "reply":
                listeners[event](*values)
                event, values = self._receive()
        except BaseException:  # otherwise the pending reply would be read as the next one
            self.stop()
            raise
        (reply,) = values
        if isinstance(reply, Error):
            raise reply
        return reply

    def stop(self) -> None:
        if self._log.closed:
            return
        self._child.kill()
        self._child.wait()
        self._log.seek(0)
        if printed := self._log.read().decode(errors="replace").strip():
            logger.debug("a child process wrote: %s", printed)
            self.last_words = " | ".join(map(one_line, printed.splitlines()[-3:]))
        for stream in (self._child.stdin, self._child.stdout, self._log):
            with contextlib.suppress(OSError):  # closing flushes, and nobody reads any more
                stream.close()

    def _receive(self) -> tuple[str, tuple[Any, ...]]:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.load(self._child.stdout)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self.stop()
        self.death = _how_it_ended(self._child.returncode)
        raise WorkerFailed(f"its process {self.death}: {self.last_words or 'it gave no reason'}")


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    if -status == signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"crashed ({signal.strsignal(-status)})"


def serve(handler: str) -> None:
    """The child's side: answer requests with `handler`, a "module:function", until the parent exits."""
    global _to_parent
    # The pipes are moved out of the libraries' reach before any is imported. What those print goes to the log.
    from_parent, _to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_until_parent_exits, args=(from_parent, requests), daemon=True).start()
    handle = pkgutil.resolve_name(handler)
    while True:
        try:
            reply = handle(*pickle.loads(requests.get()))
        except Exception as error:
            traceback.print_exc()
            reply = error if isinstance(error, Error) else WorkerFailed(f"{type(error).__name__}: {one_line(error)}")
        sys.stdout.flush()
        notify("reply", reply)


def notify(event: str, *values: object) -> None:
    """From any thread of the child, call the parent's listener named `event` with `values`."""
    with _sending:
        pickle.dump((event, values), _to_parent)
        _to_parent.flush()


def _read_until_parent_exits(from_parent: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    """Ends the child even in the middle of a request. Requests stay pickled here, since unpickling imports modules."""
    try:
        while True:
            requests.put(pickle.load(from_parent))
    finally:
        os._exit(1)
