"""Take a POST request through its route: read it, answer it while its client waits, and count the outcome."""

import asyncio
import time
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .bodies import json_response, parse, read_body, to_json
from .call import Call
from .capacity import Share
from .model import ServedModel
from .refusals import Refusal, error_body, log_failure, refusal_for
from .routes.route import Route
from .routes.table import require_served
from .service import Service

_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class Endpoint:
    """An ASGI application, since a request holds its share until its reply has been sent."""

    def __init__(self, service: Service, choose: Callable[[ServedModel, bytes], Route]) -> None:
        """`choose` gives the route for a body."""
        self._service, self._choose = service, choose

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Share(self._service.capacity) as share:
            if response := await self._response(Request(scope, receive), Call(self._service, share)):
                await response(scope, receive, send)

    async def _response(self, request: Request, call: Call) -> Response | None:
        metrics, start = self._service.metrics, time.perf_counter()
        try:
            reply = await self._reply(request, call)
        except ClientDisconnect:
            metrics.failures.labels("gone").inc()
            return None
        except asyncio.CancelledError:  # by a second Ctrl-C. uvicorn would log a traceback for each request.
            return refused(Refusal(503, "Unhealthy", "the server was stopped"), request.scope["path"])
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic of the tokenizer is no `Exception`
            return self._failed(request.scope["path"], error)
        metrics.successes.labels(call.method).inc()
        metrics.duration.observe(time.perf_counter() - start)
        return json_response(reply)

    async def _reply(self, request: Request, call: Call) -> bytes:
        body = await read_body(request, call.share, call.options.payload_limit)
        route = self._choose(call.model, body)
        require_served(route, call.model)

        async def answer() -> bytes:
            return await call.aside(to_json, await route.answer(call, parse(body, route.request)))

        return await _while_connected(request.receive, answer())

    def _failed(self, path: str, error: BaseException) -> Response:
        refusal = refusal_for(error)
        self._service.metrics.failures.labels(refusal.kind.lower()).inc()
        if refusal.status >= 500 and refusal is not error:
            log_failure(path, error)
            self._service.health.note_failure(error)
        traceback.clear_frames(error.__traceback__)  # they hold the body, in a cycle that only a collection would free
        return refused(refusal, path)


def refused(refusal: Refusal, path: str) -> Response:
    return json_response(error_body(refusal, path), refusal.status, _HEADERS.get(refusal.status))


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, bytes]) -> bytes:
    """The body has been read, so the next message can only say that the client has gone."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        return await working
    except asyncio.CancelledError:
        if leaving.done() and not leaving.cancelled():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()
