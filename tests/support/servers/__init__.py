"""Real servers on 127.0.0.1: the command in a process, or the same application in a thread, which starts sooner."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from typing import NamedTuple

from trtfuse.runtime.backends.base import Backend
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
    backend = model if isinstance(model, Backend) else open_backend(model)
    service = Service(backend, ServerOptions(**{"model_id": "tiny"} | options))
    with contextlib.closing(backend), contextlib.closing(service), bound_socket("127.0.0.1", 0) as listener:
        listener.listen()
        url, stop = f"http://127.0.0.1:{listener.getsockname()[1]}", Future()
        thread = threading.Thread(target=asyncio.run, args=[_serve_until(stop, service, listener)], daemon=True)
        thread.start()
        try:
            yield InThread(url, service)
        finally:
            stop.set_result(None)
            thread.join(30)


async def _serve_until(stop, service, listener):
    """It drops the connections at the end. uvicorn's own way to stop sleeps for up to 0.2 s."""
    server = http_server(service)
    serving = asyncio.create_task(server.serve([listener]))
    await asyncio.wrap_future(stop)
    while not (server.started or serving.done()):
        await asyncio.sleep(0)
    for listening in server.servers:
        listening.close()
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await asyncio.gather(*server.server_state.tasks)
