import codecs

import pytest

from tests.support.servers.client import Sent, answer, get, post, send, wait_until
from trtfuse.serving.http import bodies
from trtfuse.serving.http.options import ServerOptions

GOOD = b'{"inputs": "w9"}'
PAYLOAD = 200_000


@pytest.fixture
def server(served):
    """Whatever a test sends, the server holds nothing afterwards, and still answers."""
    server = served("embedder", payload_limit=PAYLOAD, max_client_batch_size=4)
    yield server
    capacity = server.service.capacity
    wait_until(lambda: capacity.inputs == capacity.memory == 0)
    assert post(server, "/embed", GOOD).status == get(server, "/health").status == 200


def chunked(*pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


NOT_JSON = {
    "nothing": (b"", "not JSON"),
    "cut short": (GOOD[:-1], "not JSON"),
    "NaN": (b'{"inputs": "w9", "dimensions": NaN}', "not JSON"),
    "high surrogate": (rb'{"inputs": "\ud83d"}', "lone surrogate at byte 12"),
    "low surrogate": (rb'{"inputs": "\ude42 w9"}', "surrogate"),
    "Latin-1": ('{"inputs": "é"}'.encode("latin-1"), "UTF-8"),
    "UTF-16": (GOOD.decode().encode("utf-16"), "UTF-8"),
    "deep": (b'{"other": ' + b"[" * 100_000, "nested too deeply"),
}


@pytest.mark.parametrize("case", NOT_JSON)
def test_a_body_that_is_not_json_gets_400(server, case):
    body, cause = NOT_JSON[case]
    for path in ("/embed", "/"):
        assert post(server, path, body).is_refusal(400, "Validation", cause)


@pytest.mark.parametrize(
    ("body", "where"),
    [("", "inputs is"), ([], "inputs is"), (["w9", ""], "inputs[1]"), ([[]], "inputs[0]")],
)
def test_an_empty_input_gets_400(server, body, where):
    assert post(server, "/embed", {"inputs": body}).is_refusal(400, "Empty", where)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": None}, "$.inputs"),
        ({"inputs": [True]}, "$.inputs[0]"),
        ({"inputs": [-1]}, "$.inputs[0]"),
        ({"inputs": [[["w9"]]]}, "$.inputs[0][0]"),
        ({"inputs": [9, "w9"]}, "mixes"),
        ({"inputs": [2, 40]}, "no token 40"),
        ({"inputs": [9], "prompt_name": "query"}, "prompt_name"),
        ({"inputs": ["w9"] * 5}, "--max-client-batch-size"),
        ({"normalize": "yes"}, "$.normalize"),
        ({"truncation_direction": "up"}, "$.truncation_direction"),
        ({"dimensions": 0}, "from 1 to 32"),
        ({"dimensions": 33}, "from 1 to 32"),
        ({"prompt_name": "other" * 1000}, "the model has query, document"),
    ],
)
def test_a_wrong_field_gets_422(server, fields, cause):
    reply = post(server, "/embed", {"inputs": "w9"} | fields)
    assert reply.is_refusal(422, "Validation", cause)
    assert len(reply.body["error"]) < 200


def test_a_tokenizer_that_fails_gets_422(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trtfuse.text.tokenizing.Tokenizer._plain", lambda *_: 1 / 0)
        assert post(server, "/embed", GOOD).is_refusal(422, "Tokenizer", "division by zero")


def test_a_task_that_the_model_lacks_gets_424(server):
    assert post(server, "/predict", GOOD).is_refusal(424, "Backend", "/predict", "routes are /v1/embeddings")
    assert post(server, "/", {"query": "w9", "texts": ["w8"]}).is_refusal(424, "Backend", "/rerank")


def test_a_wrong_path_or_method_is_answered_in_json(server):
    assert post(server, "/embedding", GOOD).is_refusal(404, "Validation", "/openapi.json")
    assert get(server, "/embed").is_refusal(405, "Validation", "GET")
    assert "no such route" in post(server, "/v1/chat/completions", GOOD).body["error"]["message"]


def test_a_body_of_another_kind_gets_415(server):
    assert post(server, "/embed", GOOD, content_type="text/plain").is_refusal(415, "Validation", "text/plain")
    assert post(server, "/embed", GOOD, content_encoding="gzip").is_refusal(415, "Validation", "compressed")


def test_what_is_json_after_all_is_taken(server):
    wanted = answer(server, "/embed", inputs="🙂")  # as a pair of surrogates
    body = '{"inputs": "🙂"}'.encode()
    replies = [
        post(server, "/embed", codecs.BOM_UTF8 + body),
        post(server, "/embed", body, content_type=None),
        post(server, "/embed", body, content_type="Application/JSON; charset=utf-8"),
        post(server, "/embed", body.ljust(PAYLOAD)),
        post(server, "/embed", chunked(body[:14], body[14:], b""), content_length=None, transfer_encoding="chunked"),
    ]
    assert [reply.body for reply in replies] == [wanted] * len(replies)


def test_an_offer_of_http2_is_ignored(server):
    wanted, offer = post(server, "/embed", GOOD).body, {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}
    assert post(server, "/embed", GOOD, **offer).body == wanted
    assert post(server, "/embed", GOOD, connection="close, Upgrade", upgrade="h2c").body == wanted
    late = send(server, "/embed", b"", content_length=len(GOOD), **offer)
    assert get(server, "/health", **offer).status == 200
    late.socket.sendall(GOOD)
    assert late.reply().body == wanted


def test_a_large_body_gets_413_before_it_has_all_come(server):
    declared = post(server, "/embed", b"", content_length=PAYLOAD + 1)
    endless = post(server, "/embed", chunked(b" " * PAYLOAD, b" "), content_length=None, transfer_encoding="chunked")
    for reply in (declared, endless):
        assert reply.is_refusal(413, "Validation", f"{PAYLOAD} bytes", "--payload-limit")


def test_a_reply_that_would_fill_the_memory_gets_413(server, monkeypatch):
    monkeypatch.setattr(ServerOptions, "memory", 6000)
    assert post(server, "/embed", {"inputs": ["w9"] * 4}).is_refusal(413, "Validation", "memory")


def test_large_headers_get_400_whether_or_not_they_end(server):
    assert get(server, "/health", cookie="c" * 60_000).status == 200
    ending = get(server, "/health", cookie="c" * 2**16)
    endless = Sent(server.url, b"GET /health HTTP/1.1\r\ncookie: ".ljust(2**16 + 1, b"c")).reply()
    for reply in (ending, endless):
        assert reply.status == 400 and "headers are over" in reply.body


@pytest.mark.parametrize("data", [b"hello\r\n\r\n", b"CONNECT / HTTP/1.1\r\n\r\n"])
def test_what_is_no_request_gets_400(server, data):
    assert Sent(server.url, data).reply().status == 400


@pytest.mark.parametrize("data", [b"", b"POST /embed HTTP/1.1\r\nhost: local"])
def test_a_connection_whose_headers_never_end_is_closed(gated, monkeypatch, data):
    monkeypatch.setattr("trtfuse.serving.http.server._IDLE_SECONDS", 0.2)
    server, gate = gated()
    in_flight = send(server, "/embed", GOOD)
    with Sent(server.url, data).socket as idle:
        assert idle.recv(1) == b""
    gate.open()
    assert in_flight.reply().status == 200


def test_a_body_that_stalls_gets_408(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(bodies, "STALL_SECONDS", 0.01)
        reply = post(server, "/embed", GOOD[:5], content_length=len(GOOD))
    assert reply.is_refusal(408, "Validation", "did not arrive")
    assert reply.headers["connection"] == "close"


def test_a_client_may_leave_in_the_middle_of_its_body(server):
    sent = send(server, "/embed", GOOD[:5], content_length=len(GOOD))
    wait_until(lambda: server.service.capacity.memory > 0)
    sent.leave()
    wait_until(lambda: server.service.capacity.memory == 0)
