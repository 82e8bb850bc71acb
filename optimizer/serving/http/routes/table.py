"""Every route that takes POST, and the one that a request to the bare URL means."""

import msgspec

from ....errors import Unsupported
from ..bodies import parse
from ..model import ServedModel
from .embeddings import EMBED, EMBED_ALL, EMBED_SPARSE, OPENAI, SIMILARITY
from .generate import GENERATE, GENERATE_AS_PIPELINE
from .labels import PREDICT
from .ranking import RERANK, RERANK_DOCUMENTS
from .route import Route
from .spans import ANSWER, ENTITIES
from .tokens import DECODE, TOKENIZE

DEFAULT_PATHS = ("/", "/invocations")  # where huggingface_hub and SageMaker post, whatever the task
# Those paths mean the first of these that the model serves, unless the body is that of a ranking or a similarity.
_BY_MODEL = (GENERATE_AS_PIPELINE, EMBED_SPARSE, EMBED, PREDICT, ENTITIES, ANSWER, EMBED_ALL)
ROUTES = (
    *(OPENAI, EMBED, EMBED_SPARSE, EMBED_ALL, SIMILARITY),
    *(RERANK, RERANK_DOCUMENTS, PREDICT, ENTITIES, ANSWER, GENERATE, TOKENIZE, DECODE),
)


class _Glance(msgspec.Struct):
    query: msgspec.Raw = msgspec.Raw()
    inputs: msgspec.Raw = msgspec.Raw()


def served_routes(model: ServedModel) -> list[Route]:
    return [route for route in ROUTES if not route.why_not_served(model)]


def served_paths(model: ServedModel) -> list[str]:
    return [route.paths[0] for route in served_routes(model)]


def require_served(route: Route, model: ServedModel) -> None:
    if reason := route.why_not_served(model):
        others = ", ".join(served_paths(model))
        raise Unsupported(f"this model does not serve {route.paths[0]}, since {reason}; its routes are {others}")


def default_routes(model: ServedModel) -> list[Route]:
    """The model's own comes first."""
    own = next(route for route in _BY_MODEL if not route.why_not_served(model))
    return [own, *(route for route in (RERANK, SIMILARITY) if not route.why_not_served(model))]


def default_route(model: ServedModel, body: bytes) -> Route:
    routes, glance = default_routes(model), parse(body, _Glance)
    if len(glance.query) and not len(glance.inputs):
        return RERANK
    if SIMILARITY in routes and memoryview(glance.inputs)[:1] == b"{":
        return SIMILARITY
    return routes[0]
