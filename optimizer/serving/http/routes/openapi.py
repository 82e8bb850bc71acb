"""Describe the routes that a model serves in OpenAPI 3.1, from the types that parse and write their bodies."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ....formats.metadata import version
from ..model import ServedModel
from ..options import ServerOptions
from ..refusals import error_type_at
from .info import Info, ModelList
from .table import DEFAULT_PATHS, default_routes, served_routes

Json = dict[str, Any]

_STATUSES = (
    "400: not JSON, or empty. 401: no key. 408: too slow. 413: too large. 415: not declared as JSON. 422: not valid. "
    "424: not for this model. 429: overloaded. 500: the run failed. 503: the device has failed."
)


def describe(model: ServedModel, options: ServerOptions) -> Json:
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    posts = {path: [route] for route in served_routes(model) for path in route.paths}
    for path, routes in (posts | dict.fromkeys(DEFAULT_PATHS, default_routes(model))).items():
        operation = schemas.operation(path, routes[0].summary, schemas.json([route.reply for route in routes]))
        operation["requestBody"] = {"required": True, "content": schemas.json([route.request for route in routes])}
        paths[path] = {"post": operation}
    gets = {
        **dict.fromkeys(("/health", "/ping", "/"), ("Whether the model runs", {})),
        "/info": ("The model and the limits", schemas.json([Info])),
        "/v1/models": ("The model, as OpenAI lists it", schemas.json([ModelList])),
        "/metrics": ("Prometheus metrics", {"text/plain": {"schema": {"type": "string"}}}),
    }
    for path, (summary, content) in gets.items():
        paths.setdefault(path, {})["get"] = schemas.operation(path, summary, content)
    description: Json = {
        "openapi": "3.1.0",
        "info": {"title": f"trtfuse serve: {options.name}", "version": version()},
        "paths": paths,
        "components": {"schemas": schemas.components},
    }
    if options.api_key is not None:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
        paths["/health"]["get"]["security"] = []
    return description


class _Schemas:
    def __init__(self) -> None:
        self.components: Json = {}

    def json(self, types: Sequence[Any]) -> Json:
        """The content of a body that has any of these types."""
        found, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
        self.components |= components
        return {"application/json": {"schema": found[0] if len(found) == 1 else {"anyOf": list(found)}}}

    def operation(self, path: str, summary: str, content: Json) -> Json:
        refusal = {"description": _STATUSES, "content": self.json([error_type_at(path)])}
        return {
            "summary": summary,
            "responses": {"200": {"description": summary, "content": content}, "default": refusal},
        }
