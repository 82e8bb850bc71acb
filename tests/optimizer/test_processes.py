"""The protocol between a parent and its child. The tests of the builder and the exporter have their own children."""

import os
import select
import subprocess
import sys

import pytest

from trtfuse.engine import toolchain
from trtfuse.errors import Unsupported
from trtfuse.processes import Worker, WorkerFailed, child_command

# Its handler runs the code that it is sent. Like some libraries, it prints as it is imported.
NOISY = """
import os, sys, time
from trtfuse.errors import Unsupported
from trtfuse.processes import notify
print("a banner", flush=True)
def run(code):
    names = dict(globals())
    exec(code, names)
    return names.get("answer")
"""


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """A folder from which children import."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "noisy.py").write_text(NOISY)
    return tmp_path


@pytest.fixture
def worker(importable):
    with Worker(child_command("noisy:run")) as started:
        yield started


def test_events_arrive_in_order_whatever_the_child_prints_or_reads(worker):
    events = []
    code = "notify('step', 1); os.write(1, b'noise'); notify('step', 2); answer = sys.stdin.read()"
    assert worker.ask(code, step=events.append) == ""
    assert events == [1, 2]


def test_the_child_outlives_an_exception(worker):
    with pytest.raises(Unsupported, match=r"^ours$"):
        worker.ask("raise Unsupported('ours')")
    with pytest.raises(WorkerFailed, match=r"^KeyError: 'theirs'$"):
        worker.ask("{}['theirs']")
    assert worker.ask("answer = 3") == 3


def test_a_child_that_cannot_start_gives_its_last_words():
    words = "its process ended with status 1: .*No module named 'absent'"
    with Worker(child_command("absent:run")) as worker, pytest.raises(WorkerFailed, match=words):
        worker.ask(bytes(1_000_000))  # more than a pipe holds


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, BrokenPipeError])
def test_a_listener_that_raises_stops_the_child(worker, interruption):
    def listen():
        raise interruption

    with pytest.raises(interruption):
        worker.ask("notify('step'); time.sleep(600)", step=listen)
    assert not worker.is_alive


def test_a_busy_child_ends_when_its_parent_is_killed(importable):
    os.mkfifo(fifo := importable / "fifo")
    work = f"held = open({str(fifo)!r}, 'w'); time.sleep(60)"
    code = f"from trtfuse.processes import *; Worker(child_command('noisy:run')).ask({work!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as parent, open(fifo) as held:
        parent.kill()
        assert select.select([held], [], [], 20)[0] == [held]  # the end of the file, as the child has closed it


@pytest.mark.parametrize(
    ("module", "version"), [("__version__ = '11.2.1.5'; print('hello')", (11, 2, 1)), ("raise OSError", ())]
)
def test_a_child_finds_full_tensorrts_version(importable, module, version):
    (importable / "tensorrt.py").write_text(module)
    assert toolchain._full_version.__wrapped__() == version
