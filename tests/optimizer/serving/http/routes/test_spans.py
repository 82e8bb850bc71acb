import pytest

from tests.support.checkpoints import assert_same_results
from tests.support.repositories import WORDS
from tests.support.servers import in_thread
from tests.support.servers.client import answer, post
from tests.support.servers.models import session_of, tiny
from trtfuse.errors import Unsupported

TEXTS = ["w9 w8 w30", " ", "é 雨 🙂 unheard w12", " ".join(WORDS[7:])]  # the last takes several windows


@pytest.mark.parametrize(("path", "stride"), [("/entities", None), ("/", 2)])
def test_entities_are_those_of_the_python_api(served, path, stride):
    wanted = session_of("tagger").entities(TEXTS, stride=stride)
    assert_same_results(answer(served("tagger"), path, inputs=TEXTS, parameters={"stride": stride}), wanted)
    assert_same_results([answer(served("tagger"), path, inputs=TEXTS[-1], parameters={"stride": stride})], wanted[-1:])


@pytest.mark.parametrize(("path", "stride"), [("/answer", None), ("/", 1)])
def test_answers_are_those_of_the_python_api(served, path, stride):
    server, parameters = served("reader"), {"doc_stride": stride}
    inputs = [{"question": "w7 w8", "context": text} for text in TEXTS]
    wanted = session_of("reader").answer([("w7 w8", text) for text in TEXTS], stride=stride)
    assert_same_results([answer(server, path, inputs=inputs, parameters=parameters)], [wanted])
    assert_same_results([[answer(server, path, inputs=inputs[-1], parameters=parameters)]], [wanted[-1:]])


def test_a_text_with_no_token_has_no_entity(served):
    assert answer(served("tagger"), "/entities", inputs=" ") == []


@pytest.mark.parametrize("parameters", [{"stride": 10}, {"aggregation_strategy": "max"}, {"ignore_labels": ["PER"]}])
def test_a_parameter_that_cannot_be_honoured_is_refused(served, parameters):
    reply = post(served("tagger"), "/entities", {"inputs": TEXTS, "parameters": parameters})
    assert reply.is_refusal(422, "Validation", *parameters)


def test_a_question_that_fills_the_window_is_refused(served):
    reply = post(served("reader"), "/answer", {"inputs": {"question": TEXTS[-1], "context": "w9"}})
    assert reply.is_refusal(422, "Validation", "shorten the question")


def test_a_default_prompt_is_refused_at_the_start():
    with pytest.raises(Unsupported, match="no default prompt"), in_thread(tiny("tagger"), default_prompt="w9 "):
        pass


def test_a_parameter_may_be_given_its_default(served):
    defaults = {"aggregation_strategy": "first", "ignore_labels": ["O"]}
    found = answer(served("tagger"), "/entities", inputs=TEXTS, parameters=defaults)
    assert_same_results(found, session_of("tagger").entities(TEXTS))


def test_a_text_too_long_for_the_memory_is_refused_before_it_is_tokenized(served, monkeypatch):
    server = served("tagger")
    monkeypatch.setattr(server.service.model.runner.windows, "of_texts", None)
    assert post(server, "/entities", {"inputs": "w9 " * 10**6}).is_refusal(413, "Validation", "memory")
