"""`Route`, and the fields that several requests share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from ....errors import InvalidInput
from ....formats.tasks import TaskName
from ....runtime.tasks.offered import NEEDS
from ....text.spec import DEFAULT_MODE
from ..call import Call
from ..model import Encode, ServedModel

Id = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_NUMBERS = {"type": "array", "items": {"type": "number"}}
# NumPy arrays, as a reply's description shows them.
Vector = Annotated[Any, msgspec.Meta(extra_json_schema=_NUMBERS)]
Matrix = Annotated[Any, msgspec.Meta(extra_json_schema={"type": "array", "items": _NUMBERS})]
VectorOrBase64 = Annotated[Any, msgspec.Meta(extra_json_schema={"anyOf": [_NUMBERS, {"type": "string"}]})]


@dataclass(frozen=True)
class Route:
    paths: tuple[str, ...]
    summary: str
    tasks: tuple[TaskName, ...]  # the model needs one of them, if there are any
    request: Any  # the two types, which are also their description in OpenAPI
    reply: Any
    answer: Callable[[Call, Any], Awaitable[Any]]
    why_unfit: Callable[[ServedModel], str | None] = lambda _: None  # for a model that has the task

    def why_not_served(self, model: ServedModel) -> str | None:
        if not self.tasks or any(map(model.has, self.tasks)):
            return self.why_unfit(model)
        needs, advice = NEEDS[self.tasks[0]]
        could_have_it = advice and (model.has("embed") or model.has("embed_tokens"))  # with another head
        return f"it needs {needs}" + (f" ({advice})" if could_have_it else "")

    def whatever_the_body(self, model: ServedModel, body: bytes) -> "Route":
        return self


class Truncation(msgspec.Struct, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["right", "left", "Right", "Left"] | None = None

    def encoder(self, model: ServedModel, prompt: str, mode: str = DEFAULT_MODE) -> Encode:
        direction = self.truncation_direction
        return model.encoder(prompt, self.truncate, direction.lower() == "left" if direction else None, mode)


class Usage(msgspec.Struct):
    """Special tokens count."""

    prompt_tokens: int
    total_tokens: int


def require_default(name: str, given: object, default: object) -> None:
    """For an option of a client's that the server lacks. To ignore it would answer another question."""
    if given not in (None, default):
        raise InvalidInput(f"{name} can only be {msgspec.json.encode(default).decode()} here; leave it out")
