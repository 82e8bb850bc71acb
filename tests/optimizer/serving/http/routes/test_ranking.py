import numpy as np
import pytest

from tests.support.servers.client import answer, post
from tests.support.servers.models import session_of

TEXTS = [*(f"w{number} w{number + 3}" for number in range(10, 30)), ""]


@pytest.fixture
def server(served):
    return served("reranker")


def ranked(texts, is_raw=False):
    """Each index with its score."""
    logits = session_of("reranker").score([("w9", text) for text in texts]).astype(np.float64)
    scores = logits if is_raw else 1 / (1 + np.exp(-logits))
    return [(index, pytest.approx(scores[index], abs=1e-3)) for index in np.argsort(-logits).tolist()]


@pytest.mark.parametrize("path", ["/rerank", "/", "/invocations"])
def test_texts_are_ranked_by_the_logit_where_sigmoids_tie(server, path):
    found = answer(server, path, query="w9", texts=TEXTS)
    assert found == [{"index": index, "score": score} for index, score in ranked(TEXTS)]
    assert found[0]["score"] == found[1]["score"] == 1
    assert found[0]["index"] > found[1]["index"]


def test_raw_scores_and_the_texts(server):
    found = answer(server, "/rerank", query="w9", texts=TEXTS, raw_scores=True, return_text=True)
    assert found == [{"index": index, "score": logit, "text": TEXTS[index]} for index, logit in ranked(TEXTS, True)]


@pytest.mark.parametrize(("path", "top_n"), [("/v1/rerank", 3), ("/v2/rerank", 0), ("/v2/rerank", 99)])
def test_documents_are_ranked_as_vllm_does(server, path, top_n):
    found = answer(server, path, query="w9", documents=[{"text": TEXTS[0]}, *TEXTS[1:]], model="any", top_n=top_n)
    results = [{"index": at, "relevance_score": score, "document": {"text": TEXTS[at]}} for at, score in ranked(TEXTS)]
    tokens = sum(4 + len(text.split()) for text in TEXTS)
    assert found.pop("id").startswith("rerank-")
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    assert found == {"model": "tiny", "usage": usage, "results": results[: top_n or None]}


def test_coheres_options_shorten_documents_and_leave_them_out(server):
    found = answer(server, "/v2/rerank", query="w9", documents=TEXTS, max_tokens_per_doc=1, return_documents=False)
    assert found["results"] == [{"index": at, "relevance_score": score} for at, score in ranked([t[:3] for t in TEXTS])]


def test_what_cannot_be_ranked_is_refused(served, server):
    assert post(server, "/rerank", {"query": "", "texts": ["w9"]}).is_refusal(400, "Empty", "query")
    assert post(server, "/rerank", {"query": "w9", "texts": []}).is_refusal(400, "Empty", "texts")
    long = {"query": "w9", "texts": ["w8 " * 9], "truncate": False}
    assert post(server, "/rerank", long).is_refusal(422, "Validation", "12 tokens")
    repeated = {"query": "w9 " * 20_000, "texts": [""] * 2000}
    assert post(server, "/rerank", repeated).is_refusal(413, "Validation", "the query beside each text")
    reply = post(served("classifier"), "/rerank", {"query": "w9", "texts": ["w8"]})
    assert reply.is_refusal(424, "Backend", "3 logits", "/predict")
