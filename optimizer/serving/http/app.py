"""The Starlette application: the routes, the pages that describe the server, and the check of the key."""

import hmac
import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .bodies import to_json
from .endpoint import Endpoint, refused
from .refusals import Refusal
from .routes import info
from .routes.openapi import describe
from .routes.table import DEFAULT_PATHS, ROUTES, default_route
from .service import Service

OPEN_PATH = "/health"  # the only one that needs no key


def application(service: Service) -> ASGIApp:
    model, options = service.model, service.options

    async def health(_: Request) -> Response:
        await service.health.require_healthy()
        return Response()

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    description, listed = describe(model, options), info.model_list(options, int(time.time()))
    pages = {
        "/info": info.server_info(model, options, service.batcher.most_tokens),
        "/v1/models": listed,
        "/v1/models/{model:path}": listed.data[0],  # any name stands for the model, as in a request
        "/openapi.json": description,
        "/api-doc/openapi.json": description,  # where TEI has it
    }
    routes = [
        Route(path, Endpoint(service, route.whatever_the_body), methods=["POST"])
        for route in ROUTES
        for path in route.paths
    ]
    routes += [Route(path, Endpoint(service, default_route), methods=["POST"]) for path in DEFAULT_PATHS]
    routes += [Route(path, health) for path in (OPEN_PATH, "/", "/ping")]
    routes += [Route("/metrics", metrics)]
    for path, page in pages.items():
        routes.append(Route(path, Response(to_json(page), media_type="application/json"), methods=["GET"]))
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, Refusal: _refused})
    return app if options.api_key is None else _RequireKey(app, options.api_key)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    fault = "there is no such route" if error.status_code == 404 else f"this route does not take {request.method}"
    refusal = Refusal(error.status_code, "Validation", f"{fault}; /openapi.json describes them all")
    response = refused(refusal, request.scope["path"])
    response.headers.update(error.headers or {})
    return response


async def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, Refusal)
    return refused(error, request.scope["path"])


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), self._key)
        if has_key or scope["path"] == OPEN_PATH:
            await self._app(scope, receive, send)
            return
        refusal = Refusal(401, "Unauthorized", "the key is missing or wrong; send the header Authorization: Bearer KEY")
        await refused(refusal, scope["path"])(scope, receive, send)
