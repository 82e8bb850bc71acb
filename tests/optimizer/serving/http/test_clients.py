"""The real clients, against real servers, get what the Python API gives. Importing one is slow, so tests do that."""

import contextlib
import dataclasses
import os
from typing import NamedTuple

import numpy as np
import pytest

import trtfuse
from tests.support.checkpoints import assert_same_results
from tests.support.repositories import LIMIT, TEXTS, WORDS, ids_of, repository, write_json
from tests.support.seq2seq import stored_answers
from tests.support.servers import command, in_thread
from tests.support.servers.models import session_of, tiny

KEY, NAME = "open-sesame", "tiny-embedder"
SENT = [text for text in TEXTS if text]  # an empty text is refused
TOO_LONG = " ".join(WORDS[4:])
QUERY = "w20 w21"


class Served(NamedTuple):
    url: str
    session: trtfuse.Session  # of the same file


@pytest.fixture(autouse=True)
def _only_our_server(monkeypatch):
    """No client takes a proxy, a key or a place for traces from the environment, and none reports its use."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = repository(tmp_path_factory.mktemp("embedder"))
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "w7 w8 "}})
    trtfuse.optimize(folder / "model.onnx", pooling="mean", verify=False).save(path := folder / "fused.onnx")
    with command(path, "--api-key", KEY, "--served-model-name", NAME) as server, trtfuse.load(path) as session:
        yield Served(server.url, session)


@contextlib.contextmanager
def served(kind):
    with in_thread(tiny(kind), api_key=KEY) as server:
        yield Served(server.url, session_of(kind))


@pytest.fixture(scope="module")
def reranker():
    with served("gentle reranker") as model:
        yield model


def assert_close(found, wanted):
    np.testing.assert_allclose(np.array(found), wanted, atol=1e-5)
    assert np.shape(found) == np.shape(wanted)


def openai_client(server, key=KEY):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.mark.parametrize("dimensions", [None, 5])
@pytest.mark.parametrize("asked", [{}, {"encoding_format": "float"}], ids=["base64 by default", "float"])
def test_openai_gets_the_vectors(embedder, asked, dimensions):
    cut = {"dimensions": dimensions} if dimensions else {}
    with openai_client(embedder) as client:
        raw = client.embeddings.with_raw_response.create(model="any", input=SENT, **asked, **cut)
    assert isinstance(raw.http_response.json()["data"][0]["embedding"], list if asked else str)
    reply, tokens = raw.parse(), sum(len(ids_of(text)) for text in SENT)
    assert_close([one.embedding for one in reply.data], embedder.session.embed(SENT, normalize=True, **cut))
    assert [one.index for one in reply.data] == list(range(len(SENT)))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (NAME, tokens, tokens)


def test_openai_lists_the_model_and_names_a_prompt_in_its_extra_body(embedder):
    with openai_client(embedder) as client:
        (model,) = client.models.list()
        assert client.models.retrieve(model.id) == model
        (found,) = client.embeddings.create(model=model.id, input="w9", extra_body={"prompt_name": "query"}).data
    assert (model.id, model.object) == (NAME, "model")
    assert_close([found.embedding], embedder.session.embed(["w7 w8 w9"], normalize=True))


@pytest.mark.parametrize(
    ("key", "asked", "kind", "cause"),
    [
        ("wrong", {"input": "w9"}, "AuthenticationError", "the key is missing or wrong"),
        (KEY, {"input": ["w9", ""]}, "BadRequestError", "input[1] is empty"),
        (KEY, {"input": "w9", "dimensions": 33}, "UnprocessableEntityError", "dimensions"),
        (KEY, {"input": ["w9"] * 2049}, "UnprocessableEntityError", "has 2049 inputs, and the limit is 2048"),
    ],
)
def test_openai_raises_its_own_error_with_our_message(embedder, key, asked, kind, cause):
    import openai

    with openai_client(embedder, key) as client, pytest.raises(getattr(openai, kind)) as raised:
        client.embeddings.create(model=NAME, **asked)
    assert cause in raised.value.body["message"]
    assert cause in str(raised.value)


def langchain_embeddings(server, **settings):
    from langchain_openai import OpenAIEmbeddings

    return OpenAIEmbeddings(base_url=f"{server.url}/v1", api_key=KEY, model=NAME, max_retries=0, **settings)


def test_langchain_embeds_more_texts_than_it_sends_at_once(embedder):
    embeddings, rng = langchain_embeddings(embedder, check_embedding_ctx_length=False), np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[4:], rng.integers(1, 2 * LIMIT))) for _ in range(embeddings.chunk_size + 50)]
    wanted = embedder.session.embed(texts, normalize=True)
    assert_close(embeddings.embed_documents(texts), wanted)
    assert_close(embeddings.embed_query(texts[7]), wanted[7])


def test_langchain_is_told_how_to_send_text_and_not_token_ids(embedder, monkeypatch):
    import openai
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)}
    by_byte = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: by_byte)  # OpenAI's own would be downloaded
    monkeypatch.delattr(tiktoken, "get_encoding")
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        langchain_embeddings(embedder).embed_documents(SENT)


def hub_client(server, key=KEY):
    from huggingface_hub import InferenceClient

    return InferenceClient(server.url, token=key)


def as_dicts(elements, *names):
    return [{name: getattr(element, name) for name in names} for element in elements]


@pytest.mark.parametrize("asked", [{}, {"normalize": False}, {"dimensions": 5}, {"prompt_name": "query"}], ids=str)
def test_the_hub_client_extracts_features(embedder, asked):
    client, wanted = hub_client(embedder), embedder.session.embed(SENT, **{"normalize": True} | asked)
    assert_close(client.feature_extraction(SENT, **asked), wanted)
    assert_close(client.feature_extraction(SENT[0], **asked), wanted[:1])


def test_the_hub_client_chooses_how_to_truncate(embedder):
    from huggingface_hub.errors import HfHubHTTPError

    client, last_words = hub_client(embedder), " ".join(WORDS[2 - LIMIT :])
    found = client.feature_extraction(TOO_LONG, truncate=True, truncation_direction="left")
    assert_close(found, embedder.session.embed([last_words], normalize=True))
    with pytest.raises(HfHubHTTPError, match="shorten it"):
        client.feature_extraction(TOO_LONG, truncate=False)


def test_the_hub_client_gets_similarities(embedder):
    query, *others = embedder.session.embed([QUERY, *SENT], normalize=True)
    assert_close(hub_client(embedder).sentence_similarity(QUERY, SENT), others @ query)


def test_the_hub_client_shows_that_its_key_is_wrong(embedder):
    from huggingface_hub.errors import HfHubHTTPError

    with pytest.raises(HfHubHTTPError, match="the key is missing or wrong"):
        hub_client(embedder, "wrong").feature_extraction("w9")


def test_the_hub_client_classifies():
    from huggingface_hub.errors import HfHubHTTPError

    with served("classifier") as model:
        client, wanted = hub_client(model), model.session.classify(SENT)
        for top_k in (None, 2):
            found = [as_dicts(client.text_classification(text, top_k=top_k), "label", "score") for text in SENT]
            assert_same_results(found, [labels[:top_k] for labels in wanted])
        with pytest.raises(HfHubHTTPError, match="candidate_labels"):
            client.zero_shot_classification(QUERY, ["mine", "yours"])


def test_the_hub_client_finds_entities():
    with served("tagger") as model:
        client, names = hub_client(model), ("entity_group", "score", "word", "start", "end")
        for stride in (None, 0):
            found = [as_dicts(client.token_classification(text, stride=stride), *names) for text in SENT]
            assert_same_results(found, model.session.entities(SENT, stride=stride))


def test_the_hub_client_gets_answers():
    with served("reader") as model:
        client, pairs = hub_client(model), [(QUERY, text) for text in SENT]
        for stride in (None, 0):
            found = [dataclasses.asdict(client.question_answering(*pair, doc_stride=stride)) for pair in pairs]
            assert_same_results([found], [model.session.answer(pairs, stride=stride)])


def test_the_hub_client_generates():
    from huggingface_hub.errors import TextGenerationError

    text, sampling = stored_answers("t5")["texts"][0], {"do_sample": True, "seed": 3, "temperature": 2.0, "top_k": 20}
    with served("generator") as model:
        client, found = hub_client(model), []
        for settings in ({"max_new_tokens": 4}, {"max_new_tokens": 12}, {"max_new_tokens": 12, **sampling}):
            found.append(client.text_generation(text, **settings))
            assert found[-1:] == model.session.generate([text], **settings)
        assert len(set(found)) == len(found)
        assert client.translation(text, generate_parameters={"max_new_tokens": 4}).translation_text == found[0]
        assert client.summarization(text, generate_parameters={"max_new_tokens": 12}).summary_text == found[1]
        with pytest.raises(TextGenerationError, match="stream must be false"):
            client.text_generation(text, stream=True)


def test_langchain_takes_a_hub_client_that_has_our_url(embedder):
    """Its `model` refuses a URL. Making one sends nothing."""
    from langchain_huggingface import HuggingFaceEndpointEmbeddings

    embeddings = HuggingFaceEndpointEmbeddings(model=NAME, huggingfacehub_api_token=KEY)
    embeddings.client = hub_client(embedder)
    assert_close(embeddings.embed_documents(SENT), embedder.session.embed(SENT, normalize=True))


def cohere_client(server, kind, key=KEY):
    import cohere

    return getattr(cohere, kind)(key, base_url=server.url, max_retries=0)


def assert_ranks(reply, session, texts, top_n=None):
    logits = session.score([(QUERY, text) for text in texts]).ravel()
    best_first = np.argsort(-logits)[:top_n]
    assert [one.index for one in reply.results] == best_first.tolist() != sorted(best_first)
    assert_close([one.relevance_score for one in reply.results], 1 / (1 + np.exp(-logits[best_first])))


@pytest.mark.parametrize("kind", ["Client", "ClientV2"])
def test_cohere_gets_the_ranks(reranker, kind):
    with cohere_client(reranker, kind) as client:
        assert_ranks(client.rerank(model="any", query=QUERY, documents=TEXTS), reranker.session, TEXTS)
        assert_ranks(client.rerank(model="any", query=QUERY, documents=TEXTS, top_n=4), reranker.session, TEXTS, 4)


def test_coheres_first_client_sends_documents_and_gets_them_back(reranker):
    with cohere_client(reranker, "Client") as client:
        reply = client.rerank(query=QUERY, documents=[{"text": text} for text in TEXTS], return_documents=True)
        with pytest.raises(Exception, match="rank_fields can only be"):
            client.rerank(query=QUERY, documents=[{"text": "w9", "title": "w8"}], rank_fields=["title"])
    assert_ranks(reply, reranker.session, TEXTS)
    assert [one.document.text for one in reply.results] == [TEXTS[one.index] for one in reply.results]


def test_coheres_second_client_limits_the_tokens_of_a_document(reranker):
    with cohere_client(reranker, "ClientV2") as client:
        reply = client.rerank(model="any", query=QUERY, documents=TEXTS, max_tokens_per_doc=2)
    assert_ranks(reply, reranker.session, [" ".join(text.split()[:2]) for text in TEXTS])


def test_cohere_raises_its_own_error_with_our_message(reranker):
    import cohere

    with cohere_client(reranker, "ClientV2", "wrong") as client, pytest.raises(cohere.UnauthorizedError) as raised:
        client.rerank(model="any", query=QUERY, documents=TEXTS)
    assert "the key is missing or wrong" in raised.value.body["message"]
