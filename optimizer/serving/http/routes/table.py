"""Every route that takes POST, and the one that a request to the bare URL means."""

import msgspec

from ..bodies import parse
from ..model import ServedModel
from .embeddings import EMBED, EMBED_ALL, EMBED_SPARSE, OPENAI, SIMILARITY
from .generate import GENERATE
from .labels import PREDICT
from .ranking import RERANK, RERANK_DOCUMENTS
from .route import Route
from .spans import ANSWER, ENTITIES
from .tokens import DECODE, TOKENIZE

DEFAULT_PATHS = ("/", "/invocations")  # where huggingface_hub and SageMaker post, whatever the task
# Those paths mean the first of these that the model serves, unless the body is that of a ranking or a similarity.
_BY_MODEL = (GENERATE, EMBED_SPARSE, EMBED, PREDICT, ENTITIES, ANSWER, EMBED_ALL)
ROUTES = (OPENAI, RERANK_DOCUMENTS, RERANK, SIMILARITY, *_BY_MODEL, TOKENIZE, DECODE)


class _Glance(msgspec.Struct):
    query: msgspec.Raw = msgspec.Raw()
    inputs: msgspec.Raw = msgspec.Raw()


def served_routes(model: ServedModel) -> list[Route]:
    return [route for route in ROUTES if not route.why_not_served(model)]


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
