import pytest

from tests.support.seq2seq import POSITIONS, TEXTS
from tests.support.servers.client import answer, get, metrics, post, send, wait_until
from tests.support.servers.gates import Gate
from tests.support.servers.models import session_of
from trtfuse.errors import RunFailed
from trtfuse.runtime.generation.batch import Batch

SOME = [text for text in TEXTS if text][:4]
SHORT = {"max_new_tokens": 5}


@pytest.fixture
def server(served):
    return served("generator")


@pytest.fixture
def steps(server, monkeypatch):
    """A gate that notes the beam widths in each step."""
    gate = Gate(Batch.step, lambda batch: sorted(job.search.width for job in batch.jobs))
    monkeypatch.setattr(Batch, "step", lambda batch: gate(batch))
    yield gate
    gate.open()


def generate(texts, **settings):
    return session_of("generator").generate(texts, **settings)


def start(server, text, **parameters):
    return send(server, "/generate", {"inputs": text, "parameters": parameters})


def test_the_texts_are_those_of_the_python_api(server):
    wanted = [{"generated_text": text} for text in generate(SOME, **SHORT)]
    assert answer(server, "/generate", inputs=SOME, parameters=SHORT) == wanted
    of_tgi = {"details": False, "stop": [], "best_of": None}
    assert answer(server, "/generate", inputs=SOME[0], parameters=SHORT | of_tgi, stream=False) == wanted[0]
    reply = post(server, "/generate", {"inputs": SOME, "parameters": {"stop": ["."]}})
    assert reply.is_refusal(422, "Validation", "stop", "leave it out")


def test_several_sequences_are_listed(server):
    settings = SHORT | {"num_beams": 3, "num_return_sequences": 2}
    (wanted,) = generate(SOME[:1], **settings)
    found = answer(server, "/generate", inputs=SOME[0], parameters=settings)
    assert found == {"generated_text": wanted[0], "generated_texts": wanted}


def test_the_default_prompt_goes_in_front(served):
    plain, wanted = generate(["OK", "Heavy rain: OK"], **SHORT)
    found = answer(served("generator", default_prompt="Heavy rain: "), "/generate", inputs="OK", parameters=SHORT)
    assert found["generated_text"] == wanted != plain


def test_requests_share_steps_each_with_its_own_settings(server, steps):
    settings = [{"min_new_tokens": 6, "max_new_tokens": 6}, SHORT | {"num_beams": 3}, {"do_sample": True, "seed": 4}]
    sent = [steps.hold(lambda: start(server, SOME[0], **settings[0]))]
    sent += [start(server, text, **own) for text, own in zip(SOME[1:], settings[1:])]
    wait_until(lambda: sum(map(len, server.service.model.generator._backend.scheduler._waiting)) == 2)
    steps.open()
    found = [one.reply().body["generated_text"] for one in sent]
    assert steps.calls[:2] == [[1], [1, 1, 3]]
    assert found == [generate([text], **own)[0] for text, own in zip(SOME, settings)]


def test_a_text_leaves_the_batch_when_its_client_has_gone(server, steps):
    gone = metrics(server).get('te_request_failure{err="gone"}', 0)
    steps.hold(lambda: start(server, SOME[0], num_beams=2, min_new_tokens=99, max_new_tokens=99)).leave()
    wait_until(lambda: metrics(server).get('te_request_failure{err="gone"}') == gone + 1)
    assert server.service.capacity.inputs == 0
    steps.open()
    answer(server, "/generate", inputs=SOME[1], parameters={"min_new_tokens": 2, "max_new_tokens": 2})
    assert steps.calls == [[2], [1], [1]]


def test_a_step_that_fails_is_the_servers_fault(server, steps):
    steps.error = RunFailed("out of memory")
    assert start(server, "OK").reply().is_refusal(500, "Backend", "out of memory")
    assert get(server, "/health").status == 503
    steps.error = None
    assert get(server, "/health").status == 200


def test_a_step_that_fails_shows_even_if_its_client_has_gone(server, steps):
    steps.hold(lambda: start(server, "OK")).leave()
    wait_until(lambda: server.service.capacity.inputs == 0)
    steps.error = RunFailed("a timeout")
    steps.open()
    wait_until(lambda: get(server, "/health").status == 503)
    steps.error = None
    assert get(server, "/health").status == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"parameters": {"num_beam": 2}}, "Did you mean num_beams?"),
        ({"parameters": {"num_beams": "2"}}, "num_beams must be an integer"),
        ({"parameters": {"max_new_tokens": 10**9}}, "limit"),
        ({"parameters": {"stop": ["."]}}, "stop"),
        ({"parameters": {"truncation": 1}}, "true or false"),
        ({"inputs": "OK " * POSITIONS, "parameters": {"truncation": False}}, '"truncation": true in parameters'),
        ({"stream": True}, "stream must be false"),
    ],
)
def test_a_bad_setting_is_named(server, body, cause):
    assert post(server, "/generate", {"inputs": "OK"} | body).is_refusal(422, "Validation", cause)


def test_long_ngrams_of_a_source_count_for_their_length(server, monkeypatch):
    monkeypatch.setattr("trtfuse.serving.http.options.ServerOptions.memory", 2 * 90_000)
    for size, status in ((1, 200), (POSITIONS // 3, 413)):
        sent = start(server, "OK " * POSITIONS, truncation=True, max_new_tokens=1, encoder_no_repeat_ngram_size=size)
        assert sent.reply().status == status
