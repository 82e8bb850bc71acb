"""Turn an error into a status and a body, in the form that the route's clients read."""

import logging
import traceback
from typing import Literal

import msgspec

from ...errors import DeviceFault, Error, InvalidInput, RunFailed, Unsupported, one_line

logger = logging.getLogger(__name__)

# TEI's `error_type`, and "Unauthorized", for which TEI sends no body.
Kind = Literal["Empty", "Validation", "Tokenizer", "Backend", "Overloaded", "Unhealthy", "Unauthorized"]


class Refusal(Error):
    """An error whose status is known where it is raised."""

    def __init__(self, status: int, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


class TeiError(msgspec.Struct):
    error: str
    error_type: Kind


class OpenAiCause(msgspec.Struct):
    message: str
    type: Kind
    param: None = None
    code: None = None


class OpenAiError(msgspec.Struct):
    """`error` is as OpenAI sends it. The others are as TEI sends them on OpenAI's route."""

    error: OpenAiCause
    message: str
    type: Kind
    code: int


def refusal_for(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InvalidInput):
        return Refusal(422, "Validation", str(error))
    if isinstance(error, Unsupported):
        return Refusal(424, "Backend", str(error))
    if isinstance(error, DeviceFault):
        return Refusal(503, "Unhealthy", f"the GPU has failed, so the server must be restarted: {error}")
    if isinstance(error, Error):
        return Refusal(500, "Backend", str(error))
    return Refusal(500, "Backend", f"the server failed with {type(error).__name__}: {one_line(error)}")


def log_failure(path: str, error: BaseException) -> None:
    """Only a runtime's own message is logged, since a runtime never sees text. Any other might quote some."""
    if isinstance(error, RunFailed | DeviceFault):
        logger.error("%s failed: %s", path, error)
        return
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = " in ".join(f"{frame.name} ({frame.filename}:{frame.lineno})" for frame in reversed(frames))
    logger.error("%s failed with %s, at %s; the reply has the message", path, type(error).__name__, places)


def error_type_at(path: str) -> type[TeiError] | type[OpenAiError]:
    return OpenAiError if path.startswith(("/v1/", "/v2/")) or path == "/embeddings" else TeiError


def error_body(refusal: Refusal, path: str) -> bytes:
    message = str(refusal).encode(errors="backslashreplace").decode()
    if error_type_at(path) is TeiError:
        return msgspec.json.encode(TeiError(message, refusal.kind))
    return msgspec.json.encode(OpenAiError(OpenAiCause(message, refusal.kind), message, refusal.kind, refusal.status))
