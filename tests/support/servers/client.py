"""A plain HTTP client, which can also send what no library would, and leave before its answer."""

import http.client
import json
import socket
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

WAIT = 30  # seconds, which only a failing test spends


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: Any  # parsed if it is JSON

    def is_refusal(self, status, kind, *words):
        """In TEI's form."""
        assert (self.status, self.body["error_type"]) == (status, kind), self.body
        assert all(word in self.body["error"] for word in words), self.body
        return True


class Sent:
    """A request on a connection of its own."""

    def __init__(self, url, data):
        address = urlsplit(url)
        self.socket = socket.create_connection((address.hostname, address.port), WAIT)
        self.socket.sendall(data)

    def reply(self):
        with self.socket, http.client.HTTPResponse(self.socket) as response:
            response.begin()
            text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return Reply(response.status, response.headers, json.loads(text) if is_json else text)

    def leave(self):
        self.socket.close()


def send(server, path, body=None, method="POST", **headers):
    """`body` is bytes or a value for JSON. A header that is None is left out."""
    data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    headers = {"host": "localhost", "content_type": "application/json", "content_length": len(data)} | headers
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items() if value is not None]
    return Sent(server.url, "\r\n".join([f"{method} {path} HTTP/1.1", *lines, "", ""]).encode() + data)


def post(server, path, body, **headers):
    return send(server, path, body, **headers).reply()


def get(server, path, **headers):
    return send(server, path, method="GET", content_type=None, content_length=None, **headers).reply()


def answer(server, path, **body):
    """The body of a reply that must succeed."""
    reply = post(server, path, body)
    assert reply.status == 200, reply.body
    return reply.body


def metrics(server, **headers):
    """Each sample's value, by its name and labels."""
    lines = [line.rpartition(" ") for line in get(server, "/metrics", **headers).body.splitlines() if line[0] != "#"]
    return {name: float(value) for name, _, value in lines}


def wait_until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
