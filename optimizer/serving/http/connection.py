"""uvicorn's fast HTTP protocol, with three gaps closed.

httptools keeps headers of any size. It also drops the body of a request that offers an `Upgrade`, as Java's client and
`curl --http2` do. A server may ignore that offer, and this one does. And uvicorn would wait for ever for a
request's headers, so here a connection counts as idle until they are whole.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HEADER_BYTES = 2**16


class Connection(HttpToolsProtocol):
    _header_bytes = 0  # a bound: all that has come since the last piece of a body, or the end of the last request

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()  # after a reset, uvicorn leaves the timer, which keeps the connection
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        is_valid = self._parse(data)
        if self.transport.is_closing():
            return
        if not is_valid or self._header_bytes > _MOST_HEADER_BYTES:
            self.send_400_response(f"The request is not HTTP, or its headers are over {_MOST_HEADER_BYTES} bytes.")

    def _parse(self, data: bytes) -> bool:
        """Whether it is valid so far."""
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError:
                return False
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":  # an upgrade whatever its headers say
                    return False
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)  # after "Connection: close", the old one reads no more
        return True

    def _head_without_upgrade(self) -> bytes:
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([first, *headers, b"", b""])

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > _MOST_HEADER_BYTES:
            raise httptools.HttpParserError("the headers are too large")
        self._unset_keepalive_if_required()
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()
