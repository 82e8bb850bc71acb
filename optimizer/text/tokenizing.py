"""Check what a caller gives as text, and turn it into token ids."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from ..errors import Error, one_line
from .spec import TextSpec

Text = str | tuple[str, str]  # one text, or a pair such as a query and a passage


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]

    def values(self, role: str) -> Sequence[int]:
        """What goes into an input with that role. A mask is 1 at each token."""
        if role == "positions":
            return range(len(self.ids))
        return {"ids": self.ids, "type_ids": self.type_ids}.get(role) or [1] * len(self.ids)


def parse_tokenizer(content: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # the library raises no class of its own
        raise Error(f"the tokenizer cannot be read: {one_line(error, 150)}") from None


def length_limit(spec: TextSpec, longest: int | None) -> int | None:
    """Where texts are truncated, for a result that takes at most `longest` tokens."""
    return min(filter(None, (spec.max_length, longest)), default=None)


class Tokenizer:
    """Truncates as sentence-transformers does: special tokens are kept, and a pair loses from its longer text."""

    def __init__(self, spec: TextSpec, longest: int | None, warns: bool = True) -> None:
        self._tokenizer, self.limit = parse_tokenizer(spec.tokenizer), length_limit(spec, longest)
        self._own_limit = spec.max_length if warns else None
        self._tokenizer.no_padding()  # a tokenizer.json often holds the settings of its last use
        self._tokenizer.no_truncation()
        if self.limit:
            self._tokenizer.enable_truncation(self.limit, direction="left" if spec.truncates_on_left else "right")

    def encode(self, texts: Sequence[Text], prompt: str = "") -> list[Tokens]:
        """The library spreads the texts over all cores."""
        try:
            encodings = self._tokenizer.encode_batch_fast(with_prompt(texts, prompt))
        except Exception as error:
            raise Error(f"the tokenizer failed: {one_line(error, 150)}") from None
        is_short = self.limit and self._own_limit and self.limit < self._own_limit
        if is_short and any(len(encoding) == self.limit for encoding in encodings):
            fault = f"texts are cut at {self.limit} tokens, where the model itself takes {self._own_limit}"
            warnings.warn(f"{fault}; optimize it with a longer --seq to keep more", stacklevel=2)
        return [Tokens(encoding.ids, encoding.type_ids) for encoding in encodings]


def with_prompt(texts: Sequence[Text], prompt: str) -> list[Text]:
    """Of a pair, the first text gets it."""
    return [prompt + text if isinstance(text, str) else (prompt + text[0], text[1]) for text in texts]


def as_text(value: object, where: str) -> str:
    if not isinstance(value, str):
        advice = "; decode it" if isinstance(value, bytes) else ""
        raise Error(f"{where} must be a str, not {type(value).__name__}{advice}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{where} is not valid Unicode: it has a lone surrogate at character {error.start}") from None
    return value


def as_pair(value: object, where: str) -> tuple[str, str]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or len(items) != 2:
        found = f"{len(items)} items" if isinstance(items, list | tuple) else type(items).__name__
        raise Error(f"{where} must be two texts, such as (query, passage), not {found}")
    return as_text(items[0], f"{where}[0]"), as_text(items[1], f"{where}[1]")
