import base64
import functools

import numpy as np
import pytest

from tests.support.repositories import LIMIT, TEXTS, WORDS, ids_of
from tests.support.servers.client import answer, post
from tests.support.servers.models import WIDTH, session_of

SOME = [text for text in TEXTS if text]
LONG = " ".join(WORDS[7:30])
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5, strict=False)


@pytest.fixture
def server(served):
    return served("embedder")


def embed(texts, **options):
    return session_of("embedder").embed(texts, **{"normalize": True} | options)


@pytest.mark.parametrize("layout", ["packed", "padded", "static"])
def test_embed_gives_the_vectors_of_the_python_api(served, layout):
    assert_close(answer(served("embedder", layout), "/embed", inputs=SOME), embed(SOME))


@pytest.mark.parametrize("path", ["/embed", "/", "/invocations"])
def test_one_text_gets_a_list_of_one_vector_and_unknown_fields_are_ignored(server, path):
    found = answer(server, path, inputs="w9 w8", options={"wait_for_model": True}, truncate=None, dimensions=None)
    assert np.shape(found) == (1, WIDTH)
    assert_close(found, embed(["w9 w8"]))


@pytest.mark.parametrize("options", [{"normalize": False}, {"dimensions": 5}, {"normalize": False, "dimensions": 5}])
def test_a_vector_is_cut_before_it_is_normalized(server, options):
    found = np.array(answer(server, "/embed", inputs=SOME, **options))
    assert_close(found, embed(SOME, **options))
    assert np.allclose(np.linalg.norm(found, axis=1), 1) == options.get("normalize", True)


def test_a_reply_of_many_pieces_arrives_whole(server):
    texts = [f"{first} {second}" for first in WORDS[7:] for second in WORDS[7:27]]
    reply = post(server, "/embed", {"inputs": texts})
    assert int(reply.headers["content-length"]) > 2**18
    assert_close(reply.body, embed(texts))


def test_large_and_small_groups_of_texts_keep_their_order(server):
    texts = ["w7", "w8 " * 50_000, "w9"]
    assert_close(answer(server, "/embed", inputs=texts), embed(texts))


def test_token_ids_go_to_the_model_as_they_are(server):
    assert_close(answer(server, "/embed", inputs=ids_of("w9 w8")), embed(["w9 w8"]))
    assert_close(answer(server, "/embed", inputs=["w7", ids_of(LONG, limit=99), "w8"]), embed(["w7", LONG, "w8"]))


def test_a_named_prompt_wins_over_the_default(served):
    for default in ({"default_prompt": "w20 "}, {"default_prompt_name": "query"}):
        server = served("embedder", **default)
        assert_close(answer(server, "/embed", inputs=["w9", ids_of("w9")]), embed(["w20 w9", "w9"]))
        assert_close(answer(server, "/embed", inputs="w9", prompt_name="document"), embed(["w21 w22 w9"]))


@pytest.mark.parametrize("direction", [None, "right", "left", "Left"])
def test_a_long_text_is_cut_on_either_side(server, direction):
    words = LONG.split()[2 - LIMIT :] if direction in ("left", "Left") else LONG.split()[: LIMIT - 2]
    found = answer(server, "/embed", inputs=[LONG, ids_of(LONG, limit=99)], truncation_direction=direction)
    assert_close(found, embed([" ".join(words)] * 2))


def test_a_request_decides_on_truncation_or_else_the_server(served):
    cutting, strict = served("embedder"), served("embedder", auto_truncate=False)
    full = " ".join(LONG.split()[: LIMIT - 2])
    for server, asked in ((cutting, {"truncate": False}), (strict, {})):
        for inputs in (f"{full} w7", [*ids_of(full), 7]):
            reply = post(server, "/embed", {"inputs": inputs, **asked})
            assert reply.is_refusal(422, "Validation", f"{LIMIT} tokens", '"truncate": true')
        assert_close(answer(server, "/embed", inputs=full, **asked), embed([full]))
    assert_close(answer(strict, "/embed", inputs=LONG, truncate=True), embed([full]))


@pytest.mark.parametrize("path", ["/similarity", "/"])
def test_similarity_is_the_cosine_with_the_source(server, path):
    inputs = {"source_sentence": "w9 w10", "sentences": SOME}
    source, *others = embed(["w9 w10", *SOME], prompt_name="query")
    assert_close(answer(server, path, inputs=inputs, parameters={"prompt_name": "query"}), np.array(others) @ source)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embeddings"])
def test_openais_reply_counts_special_tokens(server, path):
    found = answer(server, path, input=SOME, model="any", user="someone")
    assert_close([one.pop("embedding") for one in found["data"]], embed(SOME))
    tokens = sum(len(ids_of(text)) for text in SOME)
    assert found == {
        "object": "list",
        "model": "tiny",
        "data": [{"object": "embedding", "index": index} for index in range(len(SOME))],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def test_base64_holds_little_endian_float32(server):
    (found,) = answer(server, "/v1/embeddings", input="w9", encoding_format="base64", dimensions=8)["data"]
    assert_close(np.frombuffer(base64.b64decode(found["embedding"]), "<f4"), embed(["w9"], dimensions=8)[0])


@pytest.mark.parametrize("ids", [[9, 8], [[9, 8]]])
def test_openais_route_refuses_ids_in_both_forms_of_error(server, ids):
    status, _, body = post(server, "/v1/embeddings", {"input": ids})
    assert "check_embedding_ctx_length=False" in body["message"]
    assert (status, body["code"], body["type"]) == (422, 422, "Validation")
    assert body["error"] == {"message": body["message"], "type": "Validation", "param": None, "code": None}


@pytest.mark.parametrize(("layout", "path"), [("packed", "/embed_all"), ("padded", "/"), ("static", "/embed_all")])
def test_embed_all_gives_a_vector_for_each_real_token(served, layout, path):
    found = answer(served("tokens", layout), path, inputs=SOME, prompt_name="query")
    for own, wanted in zip(found, session_of("tokens").embed_tokens(SOME, prompt_name="query"), strict=True):
        assert_close(own, wanted)


def test_a_mode_brings_its_own_prompt_and_not_the_servers_default(served):
    server = served("tokens", default_prompt_name="query")
    for asked, mode in ((None, "query"), ("document", "document")):
        wanted = session_of("tokens").embed_tokens(["w9"], mode=mode)
        assert_close(answer(server, "/embed_all", inputs="w9", mode=asked), wanted)


@pytest.mark.parametrize("path", ["/embed_sparse", "/"])
def test_embed_sparse_leaves_out_zeros(served, path):
    found = answer(served("sparse"), path, inputs=SOME)
    for own, wanted in zip(found, session_of("sparse").embed_sparse(SOME), strict=True):
        assert {one["index"]: one["value"] for one in own} == pytest.approx(wanted, abs=1e-5)
    assert 0 < min(map(len, found)) < len(WORDS)
