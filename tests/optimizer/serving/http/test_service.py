"""A real server under load and with a model that fails. A gate holds the model, so nothing depends on timing."""

import logging

import numpy as np
import pytest

import trtfuse
from tests.support.repositories import ids_of
from tests.support.servers import in_thread
from tests.support.servers.client import answer, get, metrics, post, send, wait_until
from tests.support.servers.models import POISON, embedder_source, session_of
from trtfuse.errors import DeviceFault, Error, RunFailed
from trtfuse.runtime.batching import GPU_TOKENS
from trtfuse.serving.http.options import ServerOptions
from trtfuse.serving.http.routes.table import ROUTES


def start(server, *texts):
    return send(server, "/embed", {"inputs": texts})


def wait_for_queue(server, rows):
    wait_until(lambda: server.service.batcher.waiting_rows == rows)


def wait_until_idle(server):
    wait_until(lambda: server.service.capacity.inputs == server.service.capacity.memory == 0)


def test_requests_share_a_run_and_nan_fails_only_its_own(gated):
    server, gate = gated("poisoned")
    first, texts, sent = gate.hold(lambda: start(server, "w7")), ["w8 w9", POISON, "w10"], []
    for count, text in enumerate(texts, 1):
        sent.append(start(server, text))
        wait_for_queue(server, count)
    gate.open()
    _, before, bad, after = (one.reply() for one in (first, *sent))
    assert sorted(gate.calls[1]) == sorted(map(ids_of, texts))
    assert bad.is_refusal(500, "Backend", "NaN", "index 0")
    wanted = session_of("embedder").embed(texts[::2], normalize=True)
    np.testing.assert_allclose(before.body + after.body, wanted, atol=1e-5)
    assert get(server, "/health").status == 200
    wait_until_idle(server)


def test_the_texts_of_a_client_that_has_gone_never_run(gated):
    server, gate = gated()
    first, gone = gate.hold(lambda: start(server, "w7")), start(server, "w8", "w9")
    wait_for_queue(server, 2)
    assert metrics(server)["te_queue_size"] == 2
    gone.leave()
    wait_for_queue(server, 0)
    gate.open()
    assert first.reply().status == start(server, "w10").reply().status == 200
    assert gate.calls == [[ids_of("w7")], [ids_of("w10")]]
    assert metrics(server)['te_request_failure{err="gone"}'] == 1
    wait_until_idle(server)


def test_a_full_server_says_so_at_once_and_is_still_healthy(gated, monkeypatch):
    server, gate = gated(max_concurrent_requests=3)
    first = gate.hold(lambda: start(server, "w7", "w8"))
    full = start(server, "w9", "w10").reply()
    assert full.is_refusal(429, "Overloaded", "2 of at most 3 inputs in flight")
    assert full.headers["retry-after"] == "1"
    assert start(server, *["w9"] * 4).reply().is_refusal(422, "Validation", "--max-concurrent-requests")
    with monkeypatch.context() as patch:
        patch.setattr(ServerOptions, "memory", server.service.capacity.memory + 100)
        assert start(server, "w9").reply().is_refusal(429, "Overloaded", "memory")
    assert [get(server, path)[::2] for path in ("/health", "/ping", "/")] == [(200, "")] * 3
    gate.open()
    assert first.reply().status == start(server, "w9", "w10").reply().status == 200
    wait_until_idle(server)


def test_a_fault_of_the_device_is_for_good(gated):
    server, gate = gated()
    gate.error = DeviceFault("an illegal address")
    assert start(server, "w7").reply().is_refusal(503, "Unhealthy", "an illegal address", "restarted")
    gate.error = None
    for reply in (get(server, "/health"), start(server, "w7").reply(), get(server, "/health")):
        assert reply.is_refusal(503, "Unhealthy", "an illegal address")
    assert len(gate.calls) == 1
    wait_until_idle(server)


def test_a_fault_shows_even_if_its_client_has_gone(gated, caplog):
    server, gate = gated()
    gate.hold(lambda: start(server, "w7")).leave()
    wait_until_idle(server)
    gate.error = DeviceFault("a timeout")
    gate.open()
    wait_until(lambda: "a timeout" in caplog.text)
    assert get(server, "/health").status == 503


def test_health_is_red_only_while_runs_keep_failing(gated):
    server, gate = gated()
    gate.error = RunFailed("no memory")
    assert start(server, "w7").reply().is_refusal(500, "Backend", "no memory")
    for _ in range(2):
        assert get(server, "/health").is_refusal(503, "Unhealthy", "no memory")
    gate.error = None
    assert get(server, "/health").status == 200

    gate.error = RunFailed("once")
    assert start(server, "w7").reply().status == 500
    gate.error, runs = None, len(gate.calls)
    assert get(server, "/health").status == get(server, "/health").status == 200
    assert len(gate.calls) == runs + 1
    wait_until_idle(server)


def test_the_key_guards_all_but_health(served):
    server = served("embedder", api_key="sesame")
    pages = ["/", "/ping", "/info", "/metrics", "/v1/models", "/openapi.json", "/api-doc/openapi.json"]
    posts = ["/", "/invocations", "/health/", "/other", *(path for route in ROUTES for path in route.paths)]
    assert {post(server, path, {"inputs": "w9"}).status for path in posts} == {401}
    assert {get(server, path).status for path in pages} == {401}
    assert {get(server, path, authorization="bearer sesame").status for path in pages} == {200}
    for wrong in ("sesame", "Basic sesame", "Bearer", "Bearer sesam", "Bearer sesame2", "Bearer sésame"):
        reply = post(server, "/embed", {"inputs": "w9"}, authorization=wrong)
        assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert post(server, "/embed", {"inputs": "w9"}, authorization="Bearer sesame").status == 200
    assert get(server, "/health").status == 200


@pytest.mark.parametrize("key", ["", " ", "key\n", "clé"])
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(Error, match="API key"):
        ServerOptions(model_id="tiny", api_key=key)


def test_no_text_reaches_a_log_or_a_metric(gated, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    (server, gate), secret = gated(), "confidential"
    fields = [{}, {"inputs": f"{secret} " * 20, "truncate": False}, {"prompt_name": secret}, {"normalize": secret}]
    replies = [post(server, f"/embed?q={secret}", {"inputs": secret} | own) for own in fields]
    replies += [post(server, "/embed", secret.encode()), post(server, f"/{secret}", {})]
    gate.error = ValueError(f"a library that quotes {secret}")
    replies += [start(server, secret).reply(), get(server, "/health")]
    assert [reply.status for reply in replies] == [200, 422, 422, 422, 400, 404, 500, 503]
    assert "/embed failed with ValueError" in caplog.text
    assert secret not in caplog.text + "".join(capfd.readouterr()) + get(server, "/metrics").body


def test_the_metrics_have_teis_names(gated):
    server, _ = gated()
    answer(server, "/embed", inputs="w7")
    answer(server, "/embed", inputs=["w7", "w8 w9"])
    post(server, "/embed", {"inputs": [""]})
    found = metrics(server)
    stages = ["", "_tokenization", "_queue", "_inference"]
    wanted = {
        'te_request_count{method="single"}': 1,
        'te_request_count{method="batch"}': 2,
        'te_request_success{method="single"}': 1,
        'te_request_success{method="batch"}': 1,
        'te_request_failure{err="empty"}': 1,
        "te_embed_count": 3,
        "te_predict_count": 0,
        "te_queue_size": 0,
        "te_request_input_length_sum": 10,
        "te_batch_next_size_sum": 3,
        "te_batch_next_tokens_sum": 10,
        **{f"te_request{stage}_duration_count": 2 for stage in stages},
    }
    assert {name: found[name] for name in wanted} == wanted
    assert not [name for name in found if name.startswith("te_") and name.endswith(("_total", "_created"))]


def test_an_engine_is_served_until_its_gpu_faults(machine, tmp_path):
    machine.has(89)
    engine = trtfuse.build(embedder_source(tmp_path / "m"), tmp_path / "e", "fp32", verify=False)
    texts = ["w9 w8 w30", "w11"] * 40
    with in_thread(engine) as server:
        found = answer(server, "/embed", inputs=texts, normalize=False)
        np.testing.assert_allclose(found, session_of("embedder").embed(texts), atol=1e-5)
        assert get(server, "/info").body["max_batch_tokens"] == GPU_TOKENS
        machine.plan.fault = "faults"
        assert start(server, "w9").reply().is_refusal(503, "Unhealthy", "CUDA_ERROR_ILLEGAL_ADDRESS")
        assert get(server, "/health").status == 503
