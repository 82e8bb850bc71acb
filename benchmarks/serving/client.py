"""A server in a process of its own, and an HTTP client that takes little of the cores which they share."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple, Self


class Running(NamedTuple):
    port: int
    pid: int


@contextlib.contextmanager
def running(*arguments: object) -> Iterator[Running]:
    """`python -m ...`, which must print its URL when it is ready, and exit with 0 at SIGTERM."""
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            ports = (found[1] for line in process.stdout if (found := re.search(r"http://127.0.0.1:(\d+)", line)))
            if (port := next(ports, None)) is None:
                raise SystemExit(f"{' '.join(map(str, arguments))} did not start")
            yield Running(int(port), process.pid)
        finally:
            process.terminate()
    if process.returncode:
        raise SystemExit(f"the server exited with {process.returncode}")


class Connection:
    """One that is kept alive. A reply must have a Content-Length."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def to(cls, port: int) -> Self:
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    def send(self, path: str, body: object = None, withheld: int = 0) -> None:
        """A GET if there is no body. Bytes go as they are, and anything else as JSON, less the last `withheld`."""
        content = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        self._writer.write(head.encode() + content[: len(content) - withheld])

    async def receive(self) -> tuple[int, bytes]:
        head = await self._reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"content-length: (\d+)", head, re.IGNORECASE)[1])
        return int(head[9:12]), await self._reader.readexactly(length)

    async def ask(self, path: str, body: object = None) -> tuple[int, bytes]:
        self.send(path, body)
        return await self.receive()

    def close(self) -> None:
        self._writer.close()
