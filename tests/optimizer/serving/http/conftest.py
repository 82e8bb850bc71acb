import contextlib
import functools

import pytest

from tests.support.servers import in_thread
from tests.support.servers.gates import Gate, rows_fed
from tests.support.servers.models import tiny
from trtfuse.runtime.backends.opening import open_backend


@pytest.fixture(scope="package")
def served():
    """Gives the server of a tiny model with some options. Tests share it, so they must not break it."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(kind, layout="packed", **options):
            return stack.enter_context(in_thread(open_backend(tiny(kind, layout), threads=1), **options))

        yield start


@pytest.fixture
def gated():
    """Gives a server of the test's own, and a gate at its model's run."""
    with contextlib.ExitStack() as stack:

        def start(kind="embedder", **options):
            backend = open_backend(tiny(kind), threads=1)
            server = stack.enter_context(in_thread(backend, **options))
            backend.run = gate = Gate(backend.run, rows_fed)
            stack.callback(gate.open)
            return server, gate

        yield start
