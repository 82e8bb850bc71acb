"""Read a request's body within the limits, and write a reply's no faster than its client reads."""

import asyncio
import codecs
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ...errors import one_line
from .capacity import Share
from .refusals import Refusal

Shape = TypeVar("Shape")

STALL_SECONDS = 60  # for a client to send its body, or to read on in its reply
_PARSED_BYTES = 16  # of memory for each byte of a body. A short text or an id is an object of its own.
_PIECE_BYTES = 2**18
_HALF_A_CHARACTER = re.compile(rb"\\u[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])")


async def read_body(request: Request, share: Share, limit: int) -> bytes:
    _require_plain_json(request.headers)
    declared, pieces, size = int(request.headers.get("content-length", 0)), [], 0
    _require_within(declared, limit)
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for piece in request.stream():
                size += len(piece)
                _require_within(size, limit)
                share.take_memory(len(piece) * _PARSED_BYTES)
                pieces.append(piece)
    except TimeoutError:
        raise Refusal(408, "Validation", f"the body did not arrive within {STALL_SECONDS} seconds") from None
    return b"".join(pieces).removeprefix(codecs.BOM_UTF8)


def _require_plain_json(headers: Mapping[str, str]) -> None:
    """A web page may post a form to any server, even one on 127.0.0.1, but it may not post JSON."""
    kind = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if kind != "application/json" and not kind.endswith("+json"):
        fault = f"the body is declared as {one_line(kind, 60)}"
        raise Refusal(415, "Validation", f"{fault}; send JSON, with the header Content-Type: application/json")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "Validation", "the body is compressed; send it as it is, with no Content-Encoding")


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(413, "Validation", f"the body is over {limit} bytes; split the request, or raise --payload-limit")


def parse(body: bytes, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        raise Refusal(422, "Validation", f"the request is not valid: {one_line(error, 200)}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if half := _HALF_A_CHARACTER.search(body):  # the parser's own message may say that the body is cut short
            fault = f"the body has a lone surrogate at byte {half.start()}, which is half of a character"
            raise Refusal(400, "Validation", f"{fault}; cut texts between whole characters") from None
        raise Refusal(400, "Validation", f"the body is not JSON in UTF-8: {one_line(error, 200)}") from None
    except RecursionError:
        raise Refusal(400, "Validation", "the body is nested too deeply") from None


def _as_list(array: np.ndarray) -> list[Any]:
    """A row at a time. That keeps few floats in memory, and lets other threads run between two rows."""
    return list(array) if array.ndim > 1 else array.tolist()


def to_json(reply: object) -> bytes:
    """It may hold NumPy arrays."""
    return msgspec.json.encode(reply, enc_hook=_as_list)


def json_response(body: bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    if len(body) <= _PIECE_BYTES:
        return Response(body, status, headers, "application/json")

    async def pieces() -> Any:
        for start in range(0, len(body), _PIECE_BYTES):
            yield body[start : start + _PIECE_BYTES]
            await asyncio.sleep(0)

    return StreamingResponse(pieces(), status, {"content-length": str(len(body))}, "application/json")
