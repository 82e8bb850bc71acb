"""The pages that describe the server: /info, /v1/models and /openapi.json."""

import json
import re

import pytest

from tests.support.repositories import LIMIT
from tests.support.servers import in_thread
from tests.support.servers.client import get, post
from tests.support.servers.models import LABELS, tiny
from tests.support.servers.schemas import matches, resolved
from trtfuse.formats.metadata import version

TEXTS = {"inputs": ["w9 w8", "w30 w7 w11"]}
DOCUMENTS = {"query": "w9", "documents": ["w8", {"text": "w7"}]}
BODIES = {
    **dict.fromkeys(["/embed", "/embed_all", "/embed_sparse", "/predict", "/entities", "/tokenize"], TEXTS),
    **dict.fromkeys(["/v1/rerank", "/v2/rerank"], DOCUMENTS),
    "/v1/embeddings": {"input": "w9"},
    "/embeddings": {"input": ["w9"], "encoding_format": "base64"},
    "/similarity": {"inputs": {"source_sentence": "w9", "sentences": ["w8"]}},
    "/rerank": {"query": "w9", "texts": ["w8"], "return_text": True},
    "/answer": {"inputs": {"question": "w9", "context": "w8 w7"}},
    "/generate": {"inputs": "OK", "parameters": {"max_new_tokens": 2, "num_beams": 2, "num_return_sequences": 2}},
    "/decode": {"ids": [9, 8]},
}
# The first is what the bare URL means.
PATHS = {
    "embedder": ["/embed", "/similarity", "/v1/embeddings", "/embeddings"],
    "tokens": ["/embed_all"],
    "sparse": ["/embed_sparse"],
    "reranker": ["/predict", "/rerank", "/v1/rerank", "/v2/rerank"],
    "classifier": ["/predict"],
    "tagger": ["/entities"],
    "reader": ["/answer"],
    "generator": ["/generate"],
}


def test_info_has_teis_fields_and_the_limits_in_force():
    limits = {"max_batch_tokens": 40, "max_batch_requests": 3, "max_concurrent_requests": 9, "auto_truncate": False}
    with in_thread(tiny("embedder"), served_model_name="mine", **limits) as server:
        info, models = get(server, "/info").body, get(server, "/v1/models").body
    assert info == limits | {
        "model_id": "tiny",
        "model_sha": None,
        "model_dtype": "float32",
        "served_model_name": "mine",
        "model_type": {"embedding": {"pooling": "mean"}},
        "max_input_length": LIMIT,
        "max_client_batch_size": 9,
        "tokenization_workers": 2,
        "version": version(),
        "sha": None,
        "docker_label": None,
    }
    assert isinstance(models["data"][0].pop("created"), int)
    assert models == {"object": "list", "data": [{"id": "mine", "object": "model", "owned_by": "trtfuse"}]}


def test_the_kind_of_model_is_named_as_tei_does(served):
    kinds = {kind: get(served(kind), "/info").body["model_type"] for kind in ("sparse", "reranker", "classifier")}
    assert kinds["sparse"] == {"embedding": {"pooling": "splade"}}
    assert kinds["reranker"] == {"reranker": {"id2label": {"0": "relevant"}, "label2id": {"relevant": 0}}}
    assert kinds["classifier"]["classifier"]["label2id"] == dict(zip(LABELS, range(3)))


def test_a_large_page_can_be_read_twice(served):
    server = served("embedder", served_model_name="m" * 2**18)  # as large as thousands of labels make it
    assert get(server, "/info").body == get(server, "/info").body


@pytest.mark.parametrize("kind", PATHS)
def test_real_requests_and_replies_match_the_description(served, kind):
    server = served(kind)
    description = get(server, "/openapi.json").body
    for reference in set(re.findall(r'"\$ref": "(.*?)"', json.dumps(description))):
        assert resolved(description, reference)

    def fits(value, part):
        return matches(description, part["content"]["application/json"]["schema"], value)

    bodies = BODIES | dict.fromkeys(["/", "/invocations"], BODIES[PATHS[kind][0]])
    posts = {path: item["post"] for path, item in description["paths"].items() if "post" in item}
    assert set(posts) == {*PATHS[kind], "/", "/invocations", "/tokenize", "/decode"}
    for path, operation in posts.items():
        good, bad, responses = post(server, path, bodies[path]), post(server, path, {}), operation["responses"]
        assert (good.status, bad.status) == (200, 422)
        assert fits(bodies[path], operation["requestBody"]) and not fits({}, operation["requestBody"])
        assert fits(good.body, responses["200"]) and not fits(bad.body, responses["200"]), path
        assert fits(bad.body, responses["default"])
    for path in ("/info", "/v1/models"):
        assert fits(get(server, path).body, description["paths"][path]["get"]["responses"]["200"])
    assert {post(server, path, BODIES[path]).status for path in set(BODIES) - set(posts)} == {424}
