"""`Route`, and the fields that several requests share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from ....errors import Unsupported
from ....formats.tasks import TaskName
from ....runtime.tasks.offered import not_offered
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
        if self.tasks and not any(map(model.has, self.tasks)):
            return str(not_offered(model.metadata, self.tasks[0]))
        return self.why_unfit(model)

    def require_served(self, model: ServedModel) -> None:
        if reason := self.why_not_served(model):
            raise Unsupported(f"this model does not serve {self.paths[0]}: {reason}")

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
