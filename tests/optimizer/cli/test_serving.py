import json
import signal
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import typer.main

from tests.support.servers import command
from tests.support.servers.client import answer, post, send, wait_until
from tests.support.servers.models import embedder_source, session_of, tiny
from trtfuse.cli.commands import app
from trtfuse.serving.http.options import ServerOptions


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    names = [option.envvar for option in typer.main.get_command(app).commands["serve"].params if option.envvar]
    for name in ["HOSTNAME", *names]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def parsed(cli, monkeypatch):
    """What the command makes of its flags and variables. Nothing is served."""

    def parse(*arguments, **variables):
        calls = []
        monkeypatch.setattr("trtfuse.cli.serving.serve_model", lambda *given: calls.append(given))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        outcome = cli("serve", *arguments)
        options, settings = calls[0][:2] if calls else (None, None)
        return SimpleNamespace(options=options, settings=settings, outcome=outcome)

    return parse


def test_teis_flags_and_its_variables_mean_the_same(parsed):
    wanted = {
        "model_id": "org/model",
        "port": 8080,
        "api_key": "key",
        "served_model_name": "mine",
        "auto_truncate": False,
        "default_prompt_name": "query",
        "max_batch_tokens": 512,
        "max_batch_requests": 4,
        "max_client_batch_size": 32,
        "max_concurrent_requests": 64,
        "payload_limit": 2000,
        "tokenization_workers": 3,
    }
    given = {name: str(value).lower() for name, value in wanted.items()}
    given |= {"dtype": "float16", "pooling": "last-token", "revision": "v2"}
    by_flags = parsed(*(word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)))
    by_variables = parsed(**{name.upper(): value for name, value in given.items()})
    for found in (by_flags, by_variables):
        assert found.options == ServerOptions(**wanted)
        assert (found.settings.precision, found.settings.pooling, found.settings.revision) == ("fp16", "last", "v2")
    found = parsed("other", "-p", "1", "--precision", "fp32")
    assert (found.options.model_id, found.options.port, found.settings.precision) == ("other", 1, "fp32")


@pytest.mark.parametrize(
    ("arguments", "variable", "host"),
    [
        ([], "", "127.0.0.1"),
        ([], "3f9c2a7be1d0", "127.0.0.1"),
        ([], "0.0.0.0", "0.0.0.0"),
        (["--hostname", "::1"], "0.0.0.0", "::1"),
    ],
)
def test_the_variable_hostname_counts_only_as_an_address(parsed, arguments, variable, host):
    assert parsed("m", *arguments, HOSTNAME=variable).options.host == host


@pytest.mark.parametrize(
    ("line", "wanted"),
    [("m", None), ("--auto-truncate m", True), ("m --auto-truncate true", True), ("m --auto-truncate=false", False)],
)
def test_auto_truncate_may_have_a_value(parsed, line, wanted):
    assert parsed(*line.split()).options == ServerOptions(model_id="m", auto_truncate=wanted)


def test_settings_that_cannot_be_meant_are_refused(parsed):
    assert parsed().outcome.is_refusal("MODEL_ID")
    assert parsed("m", "--default-prompt", "a", "--default-prompt-name", "b").outcome.is_refusal("not both")
    assert parsed("m", API_KEY="").outcome.is_refusal("API key is empty")
    assert parsed("m", DENSE_PATH="2_Dense_768").outcome.is_refusal("DENSE_PATH", "modules.json")


def test_a_taken_port_shows_before_the_model_is_read(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert cli("serve", "absent.onnx", "--port", port).is_refusal(f"port {port}", "--port")


def test_a_default_prompt_that_the_model_lacks_stops_the_start(cli):
    tiny("embedder").save("fused.onnx")
    outcome = cli("serve", "fused.onnx", "--port", 0, "--default-prompt-name", "passage")
    assert outcome.is_refusal("no prompt 'passage'", "query, document")


def is_listening(url):
    try:
        socket.create_connection(("127.0.0.1", urlsplit(url).port)).close()
    except ConnectionError:
        return False
    return True


def test_a_second_start_uses_the_cache_and_sigterm_finishes_a_request(cli, tmp_path, monkeypatch):
    arguments = [embedder_source(tmp_path / "source"), "--no-verify"]
    monkeypatch.setattr("trtfuse.cli.serving.serve", lambda service, listener, on_ready: on_ready("nowhere"))
    assert "just now" in cli("serve", *arguments, "--port", 0).out

    with command(*arguments, "--verbose", HOSTNAME="a-container") as server:
        assert "by an earlier start" in server.printed
        assert server.url.startswith("http://127.0.0.1:")
        assert post(server, "/embed?confidential", {"inputs": "w9", "prompt_name": "confidential"}).status == 422
        body = json.dumps({"inputs": "w9 confidential"}).encode()
        in_flight = send(server, "/embed", body[:5], content_length=len(body))
        answer(server, "/embed", inputs="w8")  # so the earlier request has been accepted

        server.process.terminate()
        wait_until(lambda: not is_listening(server.url))
        in_flight.socket.sendall(body[5:])
        wanted = session_of("embedder").embed(["w9 confidential"], normalize=True)
        np.testing.assert_allclose(in_flight.reply().body, wanted, atol=1e-5)
        printed = server.process.stdout.read()
        assert server.process.wait() == 0
        assert "confidential" not in printed and "Traceback" not in printed


def test_a_second_ctrl_c_refuses_the_requests_in_flight(tmp_path):
    tiny("embedder").save(tmp_path / "fused.onnx")
    with command(tmp_path / "fused.onnx") as server:
        in_flight = send(server, "/embed", b"{", content_length=20)
        answer(server, "/embed", inputs="w8")  # so the earlier request has been accepted
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: not is_listening(server.url))
        server.process.send_signal(signal.SIGINT)
        assert in_flight.reply().is_refusal(503, "Unhealthy", "stopped")
        assert server.process.stdout.read() == ""
        assert server.process.wait() == 0
