"""Rank texts for a query, in TEI's shape and in that of vLLM, Jina and Cohere."""

import secrets
from collections.abc import Sequence

import msgspec
import numpy as np

from ....text.activation import activation_named
from ..call import Call, require_size
from ..model import ServedModel
from .labels import label_names
from .route import Count, Route, Truncation, Usage, require_default


class RerankRequest(Truncation):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class Rank(msgspec.Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


async def rerank(call: Call, request: RerankRequest) -> list[Rank]:
    _admit(call, request.query, "texts", request.texts)
    ranked = await _ranked(call, request.query, request.texts, request, request.raw_scores)
    return [Rank(index, score, request.texts[index] if request.return_text else None) for index, score in ranked]


class Document(msgspec.Struct):
    text: str


class DocumentsRequest(Truncation):
    """Any `model` is taken. A `top_n` of 0 gives all."""

    query: str
    documents: list[str | Document]
    model: str | None = None
    top_n: Count | None = None
    return_documents: bool | None = True
    max_tokens_per_doc: Count | None = None
    rank_fields: list[str] | None = None


class Relevance(msgspec.Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class DocumentsReply(msgspec.Struct):
    id: str
    model: str
    usage: Usage
    results: list[Relevance]


async def rerank_documents(call: Call, request: DocumentsRequest) -> DocumentsReply:
    require_default("rank_fields", request.rank_fields, ["text"])
    call.share.require_count(len(request.documents))
    texts = read = [one if isinstance(one, str) else one.text for one in request.documents]
    _admit(call, request.query, "documents", texts)
    if count := request.max_tokens_per_doc:
        read = await call.map(lambda group: call.model.lister.first_tokens(group, count), texts)
    ranked = await _ranked(call, request.query, read, request, is_raw=False)
    results = [
        Relevance(index, score, None if request.return_documents is False else Document(texts[index]))
        for index, score in ranked[: request.top_n or None]
    ]
    return DocumentsReply(
        f"rerank-{secrets.token_hex(16)}", call.options.name, Usage(call.tokens, call.tokens), results
    )


def _admit(call: Call, query: str, name: str, texts: Sequence[str]) -> None:
    """A text may be empty, as in TEI."""
    call.share.require_count(len(texts))
    require_size("query", len(query))
    call.admit(name, [(query, text) for text in texts])


async def _ranked(
    call: Call, query: str, texts: Sequence[str], truncation: Truncation, is_raw: bool
) -> list[tuple[int, float]]:
    """Each text's index and score, best first."""
    encode = truncation.encoder(call.model, call.model.prompt(None))
    rows = await call.one_row_each([(query, text) for text in texts], encode)
    logits = np.array(await call.run("score", rows, lambda _, logit: logit.item()), np.float32)
    scores = activation_named("Identity" if is_raw else "Sigmoid")(logits).tolist()
    # By the logit, since a sigmoid rounds strong candidates to the same 1.0.
    return [(index, scores[index]) for index in np.argsort(-logits, kind="stable").tolist()]


def _why_no_ranking(model: ServedModel) -> str | None:
    labels = len(label_names(model))
    return None if labels == 1 else f"it gives {labels} logits for a pair, and a ranking needs one"


RERANK = Route(("/rerank",), "Texts, best first", ("score",), RerankRequest, list[Rank], rerank, _why_no_ranking)
RERANK_DOCUMENTS = Route(
    ("/v1/rerank", "/v2/rerank"),
    "Documents, best first",
    ("score",),
    DocumentsRequest,
    DocumentsReply,
    rerank_documents,
    _why_no_ranking,
)
