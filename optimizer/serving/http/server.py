"""Listen on a socket, and run the application in uvicorn until a signal ends it."""

import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from ...errors import Error, one_line
from .app import application
from .bodies import STALL_SECONDS
from .connection import Connection
from .service import Service

_IDLE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that they are the ones to close it


def bound_socket(host: str, port: int) -> socket.socket:
    """It does not listen yet. So a port that is taken shows at once, and clients are refused while the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host!r}: {one_line(error)}; give an address such as 0.0.0.0") from None
    family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    with _explaining(host, port), contextlib.ExitStack() as unless_bound:
        listener = unless_bound.enter_context(socket.socket(family, kind, protocol))
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows, it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # ends the connection of a client that stops reading
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
        listener.bind(address)
        unless_bound.pop_all()
    return listener


@contextlib.contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot listen on {host} at port {port}: {error.strerror}; choose --host or --port") from None


def http_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        application(service),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a URL may hold a user's text
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def serve(service: Service, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in flight are answered. `on_ready` gets the URL."""
    server = http_server(service)
    host, port = listener.getsockname()[:2]
    gc.collect()
    gc.freeze()  # a collection stops every thread, so it is spared all that has been loaded
    with _stopping_at_signals(server):
        with _explaining(host, port):
            listener.listen(server.config.backlog)
        on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        server.run([listener])


@contextlib.contextmanager
def _stopping_at_signals(server: uvicorn.Server) -> Iterator[None]:
    """Once it has finished, uvicorn raises the signal again. This handler takes it, so that the status is 0."""

    def stop(*_: object) -> None:
        server.should_exit = True

    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]
    before = {one: signal.signal(one, stop) for one in endings if signal.getsignal(one) != signal.SIG_IGN}
    try:
        yield
    finally:
        for ending, handler in before.items():
            signal.signal(ending, handler)
