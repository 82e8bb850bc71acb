"""What a result stores so that it can take text, as `docs/formats.md` describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ..errors import InvalidInput, Unsupported, one_line

InputRole = Literal["ids", "type_ids", "mask", "positions", "pooling_mask", "key_mask"]
POOLING_MASK = "pooling_mask"  # the input, 0 at a prompt's tokens, of a model that leaves those out of its pooling
LACKS_TYPE_IDS = "its checkpoint reads token_type_ids, and it was exported without them; export it with that input"
KEY_MASK = "key_mask"  # the input, 0 at tokens that no token attends to, of a model that expands its queries with such
QUERY, DOCUMENT, CLASSIFY, DEFAULT_MODE = "query", "document", "classify", "default"  # the names of modes
Id = Annotated[int, msgspec.Meta(ge=0)]
Length = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Chat:
    """A chat template that frames each text or pair."""

    template: str = field(repr=False)  # in Jinja
    variables: dict[str, Any]  # what it gets besides the messages, such as `eos_token`
    is_structured: bool = False  # whether a message's content is a list of parts, and not a string
    keeps_suffix: bool = True  # whether what follows the last text survives truncation


@dataclass(frozen=True)
class AddedPiece:
    """A token that is taken out of a text before SentencePiece sees it, with any whitespace that it strips."""

    content: str
    strips_left: bool
    strips_right: bool


@dataclass(frozen=True)
class Pieces:
    """SentencePiece models, in base64. The tokenizer.json beside them only gives each piece its id."""

    source: str = field(repr=False)
    added: list[AddedPiece]
    # These two are None unless generated text has a vocabulary of its own.
    target: str | None = field(repr=False)
    target_vocabulary: dict[str, int] | None = field(repr=False)


@dataclass(frozen=True)
class Expansion:
    """ColBERT fills a short query up to `length` with one token, and keeps those tokens' vectors too."""

    token_id: Id
    length: Length
    is_attended: bool


@dataclass(frozen=True)
class Mode:
    """How one kind of text is treated, in a model that tells kinds apart, such as queries and documents."""

    max_length: Length | None = None  # if it is below the model's
    uses_chat: bool = True
    expansion: Expansion | None = None
    skipped_ids: list[int] = field(default_factory=list)  # tokens that get no vector, such as punctuation
    kept_ids: list[int] | None = None  # if given, only these get one

    def keeps(self, ids: Sequence[int]) -> np.ndarray:
        """For each token, whether it gets a vector."""
        is_kept = ~np.isin(ids, self.skipped_ids)
        return is_kept if self.kept_ids is None else is_kept & np.isin(ids, self.kept_ids)


@dataclass(frozen=True)
class TextSpec:
    tokenizer: str = field(repr=False)  # the content of a tokenizer.json
    max_length: Length | None = None  # the model's own limit, in tokens
    prompts: dict[str, str] = field(default_factory=dict)  # by name; one goes in front of each text
    default_prompt: str | None = None  # the name of the one that is used if none is asked for
    pools_prompt: bool = True  # False if the repository leaves a prompt's tokens out of the pooling
    pad_id: Id = 0
    pads_on_left: bool = False
    truncates_on_left: bool = False
    inputs: dict[str, InputRole] = field(default_factory=dict)  # what fills each of the model's inputs
    longest_asked: Length | None = None  # the largest `--seq`, if that is below the limit
    refuses_longer: bool = False  # for a text that the model would take whole, and a default length would cut
    gives_type_ids: bool = True  # if not, a model that takes them gets zeros
    lacks_type_ids: bool = False  # its checkpoint tells a pair's texts apart by them, and the graph has no such input
    splits_special_tokens: bool = False  # whether "[SEP]" in a text is read as ordinary characters
    special_ids: list[int] = field(default_factory=list)  # one that ends a prompt is not counted as part of it
    chat: Chat | None = None
    activation: str | None = None  # of a reranker's logits: see `activation.py`. None if it is not recorded.
    cleans_spaces: bool = False  # whether decoded text loses the space before punctuation
    pieces: Pieces | None = None
    unknown_id: Id | None = None
    modes: dict[str, Mode] = field(default_factory=dict)

    def mode(self, name: str) -> Mode:
        return self.modes.get(name, Mode())

    @property
    def is_multi_vector(self) -> bool:
        return QUERY in self.modes

    @property
    def takes_prompts(self) -> bool:
        return self.pools_prompt or POOLING_MASK in self.inputs

    def prompt(self, name: str | None = None, given: str | None = None) -> str:
        """The text to put in front of each input."""
        if name is not None and given is not None:
            raise InvalidInput("give prompt or prompt_name, not both")
        if given is not None and not isinstance(given, str):
            raise InvalidInput(f"prompt must be a str, not {type(given).__name__}")
        if given is None and (name := self.default_prompt if name is None else name) is not None:
            if not isinstance(name, str) or name not in self.prompts:
                known = ", ".join(self.prompts) or "none"
                raise InvalidInput(f"there is no prompt {one_line(repr(name), 60)}; the model has {known}")
            given = self.prompts[name]
        if given and not self.takes_prompts:
            cause = "the model leaves a prompt out of its pooling, and this file has no input for that"
            raise Unsupported(f"{cause}; optimize its checkpoint again")
        return given or ""
