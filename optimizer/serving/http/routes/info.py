"""The pages that say what is served."""

from typing import Any

import msgspec

from ....formats.metadata import version
from ..model import ServedModel
from ..options import ServerOptions
from .labels import label_names

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Info(msgspec.Struct, kw_only=True):
    model_id: str
    model_sha: str | None
    model_dtype: str
    served_model_name: str
    model_type: dict[str, dict[str, Any]]
    max_input_length: int | None
    max_batch_tokens: int
    max_batch_requests: int | None
    max_client_batch_size: int
    max_concurrent_requests: int
    auto_truncate: bool
    tokenization_workers: int
    version: str
    sha: None = None  # these two describe a build of TEI
    docker_label: None = None


def server_info(model: ServedModel, options: ServerOptions, batch_tokens: int) -> Info:
    origin = model.metadata.origin
    return Info(
        model_id=options.model_id,
        model_sha=origin.commit if origin else None,
        model_dtype=_DTYPES[model.metadata.precision],
        served_model_name=options.name,
        model_type=_model_type(model),
        max_input_length=model.longest,
        max_batch_tokens=batch_tokens,
        max_batch_requests=options.max_batch_requests,
        max_client_batch_size=options.most_inputs,
        max_concurrent_requests=options.max_concurrent_requests,
        auto_truncate=model.truncates,
        tokenization_workers=options.tokenization_workers,
        version=version(),
    )


def _model_type(model: ServedModel) -> dict[str, dict[str, Any]]:
    """TEI's three kinds, and for any other task its name."""
    if model.has("embed_sparse"):
        return {"embedding": {"pooling": "splade"}}
    if model.has("embed"):
        pooling = model.task("embed").pooling or model.metadata.pooling
        return {"embedding": {"pooling": "last_token" if pooling == "last" else pooling}}
    if model.has("classify") or model.has("score"):
        names = label_names(model)
        return {"reranker" if len(names) == 1 else "classifier": _label_tables(names)}
    if model.has("entities"):
        return {"entities": _label_tables(model.task("entities").labels)}
    if model.has("answer") or model.has("generate"):
        return {"answer" if model.has("answer") else "generate": {}}
    return {"embedding": {"pooling": None}}


def _label_tables(names: list[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


class ListedModel(msgspec.Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str


class ModelList(msgspec.Struct, tag_field="object", tag="list"):
    data: list[ListedModel]


def model_list(options: ServerOptions, started: int) -> ModelList:
    return ModelList([ListedModel(options.name, started, "trtfuse")])
