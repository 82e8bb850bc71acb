"""What a result stores so that it can take text, as `docs/formats.md` describes."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec

from ..errors import Error, Unsupported

InputRole = Literal["ids", "type_ids", "mask", "positions"]


@dataclass(frozen=True)
class TextSpec:
    tokenizer: str = field(repr=False)  # the content of a tokenizer.json
    max_length: Annotated[int, msgspec.Meta(ge=1)] | None = None  # the model's own limit, in tokens
    prompts: dict[str, str] = field(default_factory=dict)  # by name; one goes in front of each text
    default_prompt: str | None = None  # the name of the one that is used if none is asked for
    pools_prompt: bool = True  # False if the repository leaves a prompt's tokens out of the pooling
    pad_id: Annotated[int, msgspec.Meta(ge=0)] = 0
    pads_on_left: bool = False
    truncates_on_left: bool = False
    inputs: dict[str, InputRole] = field(default_factory=dict)  # what fills each of the model's inputs

    def prompt(self, name: str | None = None, given: str | None = None) -> str:
        """The text to put in front of each input."""
        if name is not None and given is not None:
            raise Error("give prompt or prompt_name, not both")
        if given is not None and not isinstance(given, str):
            raise Error(f"prompt must be a str, not {type(given).__name__}")
        if given is None and (name := self.default_prompt if name is None else name) is not None:
            if not isinstance(name, str) or name not in self.prompts:
                raise Error(f"there is no prompt {name!r}; the model has {', '.join(self.prompts) or 'none'}")
            given = self.prompts[name]
        if given and not self.pools_prompt:
            raise Unsupported("the model leaves a prompt out of its pooling (include_prompt), which trtfuse cannot do")
        return given or ""
