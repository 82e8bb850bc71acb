"""Real servers on 127.0.0.1: the command in a process, or the same application in a thread, which starts sooner."""

import contextlib
import os
import subprocess
import sys
import threading
from typing import NamedTuple

from trtfuse.runtime.backends.opening import open_backend
from trtfuse.serving.http.options import ServerOptions
from trtfuse.serving.http.server import bound_socket, http_server
from trtfuse.serving.http.service import Service


class Command(NamedTuple):
    url: str
    process: subprocess.Popen
    printed: str  # up to its URL, on both streams


@contextlib.contextmanager
def command(*arguments, **variables):
    """`trtfuse serve` on a free port. At the end it must take SIGTERM well."""
    line = [sys.executable, "-m", "trtfuse", "serve", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, env=os.environ | {"PORT": "0"} | variables, **pipes) as process:
        try:
            printed = ""
            while not (last := process.stdout.readline()).startswith("Serving"):
                assert last, printed
                printed += last
            yield Command(last.split()[-1], process, printed + last)
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


class InThread(NamedTuple):
    url: str
    service: Service


@contextlib.contextmanager
def in_thread(model, **options):
    """`model` is anything that `load` takes, or a backend. `options` are those of `ServerOptions`."""
    backend = model if hasattr(model, "metadata") else open_backend(model)
    service = Service(backend, ServerOptions(**{"model_id": "tiny"} | options))
    with contextlib.closing(backend), contextlib.closing(service), bound_socket("127.0.0.1", 0) as listener:
        listener.listen()
        server, url = http_server(service), f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield InThread(url, service)
        finally:
            server.should_exit = True
            thread.join(30)
