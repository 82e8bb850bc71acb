"""Check what a caller gives as text, and turn it into token ids."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tokenizers

from ..errors import Error, InvalidInput, Unsupported, one_line
from .long_texts import Shortener, are_both_long, is_long, truncated_pair
from .pieces import Splitter
from .spec import DEFAULT_MODE, Expansion, TextSpec

Text = str | tuple[str, str]  # one text, or a pair such as a query and a passage
MOST_CHARACTERS = 2**22


@dataclass(slots=True)
class Tokens:
    ids: list[int]
    type_ids: list[int]
    unpooled: int = 0  # how many at the start are those of a prompt that the pooling leaves out
    unattended: int = 0  # how many at the end only attend to the others

    def values(self, role: str) -> Sequence[int]:
        """What goes into an input with that role."""
        if role == "ids":
            return self.ids
        if role == "type_ids":
            return self.type_ids
        if role == "positions":
            return range(len(self.ids))
        if role == "key_mask":
            return [1] * (len(self.ids) - self.unattended) + [0] * self.unattended
        zeros = min(self.unpooled, len(self.ids)) if role == "pooling_mask" else 0
        return [0] * zeros + [1] * (len(self.ids) - zeros)


def parse_tokenizer(content: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # the library raises no class of its own
        raise Error(f"the tokenizer cannot be read: {one_line(error, 150)}") from None


@contextlib.contextmanager
def tokenizer_errors() -> Iterator[None]:
    """The library raises no class of its own."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"the tokenizer failed: {one_line(error, 150)}") from None


def length_limit(spec: TextSpec, longest: int | None) -> int | None:
    """Where texts are truncated, for a result that takes at most `longest` tokens."""
    return min(filter(None, (spec.max_length, spec.longest_asked, longest)), default=None)


class Tokenizer:
    """Truncates as sentence-transformers does: special tokens are kept, and a pair loses from its longer text.

    A text past the limit is cut if `truncation` is True, and refused if it is False. With None, the spec decides.
    """

    def __init__(
        self,
        spec: TextSpec,
        longest: int | None,
        warns: bool = True,
        truncation: bool | None = None,
        mode: str = DEFAULT_MODE,
    ) -> None:
        spec, self._expansion = _in_mode(spec, mode, longest), spec.mode(mode).expansion
        self._spec, self.limit = spec, length_limit(spec, longest)
        if self._expansion and self.limit and self.limit < self._expansion.length:
            fault = f"the model expands a query to {self._expansion.length} tokens, but this result takes {self.limit}"
            raise Unsupported(f"{fault}; optimize it with a longer --max-length or --seq")
        refuses = (spec.refuses_longer and warns) if truncation is None else not truncation
        self._own_limit = spec.max_length if warns and truncation is None else None
        self._most = self.limit if refuses else None
        self._advice = "shorten it, or give truncation=True"
        if truncation is None:
            self._advice = (
                f"to truncate it, optimize the model with --max-length {self._most}, or else with a longer --seq"
            )
        if self._most:
            self.limit = self._most + 1  # so that a text which is too long shows
        self._tokenizer = set_up_tokenizer(spec, self.limit)
        self._splitter = Splitter(spec.pieces, spec.splits_special_tokens) if spec.pieces else None
        self._template = None
        if spec.chat:
            from .chat import ChatTemplate  # few models need Jinja

            self._template = ChatTemplate(spec.chat)

    def encode(self, texts: Sequence[Text], prompt: str = "", advice: str | None = None) -> list[Tokens]:
        """The library spreads the texts over all cores. `advice` tells a caller outside Python how to allow a cut."""
        with tokenizer_errors():
            rows = self._with_template(texts, prompt) if self._template else self._plain(texts, prompt)
        for text, row in zip(texts, rows):
            if self._most and len(row.ids) > self._most:
                raise InvalidInput(f"{_named(text)} has over {self._most} tokens; {advice or self._advice}")
        is_short = self.limit and self._own_limit and self.limit < self._own_limit
        if is_short and any(len(row.ids) == self.limit for row in rows):
            fault = f"texts are cut at {self.limit} tokens, where the model itself takes {self._own_limit}"
            warnings.warn(f"{fault}; optimize it with a longer --seq to keep more", stacklevel=2)
        return [_expanded(row, self._expansion) for row in rows] if self._expansion else rows

    @functools.cached_property
    def _last_id(self) -> int:
        return max(self._tokenizer.get_vocab().values())

    def from_ids(self, ids: list[int], advice: str | None = None) -> Tokens:
        """Ids that the caller has made. Nothing is added, and a cut keeps the special tokens at the ends."""
        if max(ids) > self._last_id:
            raise InvalidInput(f"there is no token {max(ids)}; the ids run from 0 to {self._last_id}")
        if self._most and len(ids) > self._most:
            fault = f"a list of {len(ids)} ids is past the limit of {self._most} tokens"
            raise InvalidInput(f"{fault}; {advice or self._advice}")
        if self.limit and len(ids) > self.limit:
            frame = self._tokenizer.encode("").ids
            head = list(itertools.takewhile(frame.__contains__, ids[: len(frame)]))
            tail = list(itertools.takewhile(frame.__contains__, ids[::-1][: len(frame) - len(head)]))[::-1]
            body, room = ids[len(head) : len(ids) - len(tail)], self.limit - len(head) - len(tail)
            ids = head + (body[len(body) - room :] if self._spec.truncates_on_left else body[:room]) + tail
        return Tokens(ids, [0] * len(ids))

    def token_id(self, token: str) -> int | None:
        """The id of a token of the vocabulary, such as the language code "de_DE"."""
        return self._tokenizer.token_to_id(as_text(token, "a token"))

    def _plain(self, texts: Sequence[Text], prompt: str) -> list[Tokens]:
        """Of a pair, the first text gets the prompt."""
        prompted = [prompt + text if isinstance(text, str) else (prompt + text[0], text[1]) for text in texts]
        if self._splitter:
            encodings = self._tokenizer.encode_batch_fast(
                [self._split(text) for text in prompted], is_pretokenized=True
            )
        else:
            encodings = self._encodings([self._shortened(text) for text in prompted])
        unpooled = 0 if self._spec.pools_prompt else self._length_of(prompt)
        return [Tokens(encoding.ids, self._type_ids(encoding), unpooled) for encoding in encodings]

    def _split(self, text: Text) -> list[str] | tuple[list[str], list[str]]:
        """SentencePiece splits a text as a whole, so a long one is cut only afterwards."""
        assert self._splitter is not None
        if not isinstance(text, str):
            return self._splitter.split(text[0]), self._splitter.split(text[1])
        pieces = self._splitter.split(text)
        if self.limit is None:
            return pieces
        return pieces[-self.limit :] if self._spec.truncates_on_left else pieces[: self.limit]

    def _encodings(self, texts: Sequence[Text]) -> list[tokenizers.Encoding]:
        apart = {}
        for index, text in enumerate(texts):
            if self.limit and not isinstance(text, str) and are_both_long(text, self.limit):
                apart[index] = truncated_pair(self._whole, text, self.limit, self._spec.truncates_on_left)
        others = iter(self._tokenizer.encode_batch_fast([t for index, t in enumerate(texts) if index not in apart]))
        return [apart[index] if index in apart else next(others) for index in range(len(texts))]

    def _length_of(self, prompt: str) -> int:
        """A prompt's tokens with those in front of it, but without the one that ends every text."""
        ids = self._tokenizer.encode(prompt).ids if prompt else []
        return len(ids) - 1 if ids and ids[-1] in self._spec.special_ids else len(ids)

    def _with_template(self, texts: Sequence[Text], prompt: str) -> list[Tokens]:
        assert self._template is not None and self._spec.chat is not None
        rendered = [self._shortened(self._template.render(text, prompt)) for text in texts]
        rows, suffix = [], functools.cache(self._suffix)
        for text, encoding in zip(texts, self._tokenizer.encode_batch_fast(rendered, add_special_tokens=False)):
            ids = encoding.ids
            if len(ids) == self.limit and self._spec.chat.keeps_suffix:
                kept = suffix(not isinstance(text, str), prompt)[-len(ids) :]
                ids[len(ids) - len(kept) :] = kept
            rows.append(Tokens(ids, self._type_ids(encoding)))
        return rows

    def _suffix(self, is_pair: bool, prompt: str) -> list[int]:
        """The tokens after the last text, where a model gives its answer: those in which two renderings end alike."""
        assert self._template is not None
        renderings = [self._template.render((text, text) if is_pair else text, prompt) for text in ("0", "1 2 3 4")]
        one, other = (self._whole.encode(rendering, add_special_tokens=False).ids for rendering in renderings)
        for count, (left, right) in enumerate(zip(reversed(one), reversed(other))):
            if left != right:
                return one[len(one) - count :]
        return []

    def _type_ids(self, encoding: tokenizers.Encoding) -> list[int]:
        return encoding.type_ids if self._spec.gives_type_ids else [0] * len(encoding)

    def _shortened(self, text: Text) -> Text:
        if self.limit is None or not is_long(text if isinstance(text, str) else max(text, key=len), self.limit):
            return text
        shortener = Shortener(self._whole, keeps_end=self._spec.truncates_on_left)
        return shortener.text(text, self.limit) if isinstance(text, str) else shortener.pair(text, self.limit)

    @functools.cached_property
    def _whole(self) -> tokenizers.Tokenizer:
        """One that does not truncate. It is a copy, since other threads may be using the first."""
        return set_up_tokenizer(self._spec, None)


def _named(text: Text) -> str:
    if isinstance(text, str):
        return f"the text that starts {one_line(repr(text[:60]), 80)}"
    return f"the pair of {one_line(repr(text[0][:30]), 40)} and {one_line(repr(text[1][:30]), 40)}"


def _in_mode(spec: TextSpec, name: str, longest: int | None) -> TextSpec:
    mode = spec.mode(name)
    if mode.max_length and mode.max_length < (spec.max_length or mode.max_length + 1):
        refuses = spec.refuses_longer and mode.max_length > (length_limit(spec, longest) or mode.max_length)
        spec = replace(spec, max_length=mode.max_length, refuses_longer=refuses)
    return spec if mode.uses_chat else replace(spec, chat=None)


def _expanded(row: Tokens, expansion: Expansion) -> Tokens:
    added = max(0, expansion.length - len(row.ids))
    ids, type_ids = row.ids + [expansion.token_id] * added, row.type_ids + [0] * added
    return Tokens(ids, type_ids, unattended=0 if expansion.is_attended else added)


def set_up_tokenizer(spec: TextSpec, limit: int | None) -> tokenizers.Tokenizer:
    tokenizer = parse_tokenizer(spec.tokenizer)
    tokenizer.encode_special_tokens = spec.splits_special_tokens
    tokenizer.no_padding()  # a tokenizer.json often holds the settings of its last use
    tokenizer.no_truncation()
    if limit:
        tokenizer.enable_truncation(limit, direction="left" if spec.truncates_on_left else "right")
    return tokenizer


def as_text(value: object, where: str) -> str:
    if not isinstance(value, str):
        advice = "; decode it" if isinstance(value, bytes) else ""
        raise InvalidInput(f"{where} must be a str, not {type(value).__name__}{advice}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"{where} is not valid Unicode: it has a lone surrogate at character {error.start}"
        ) from None
    return value


def as_whole_text(value: object, where: str) -> str:
    """For a text that must be tokenized to its end, which takes some 120 bytes of memory a character."""
    if isinstance(value, str):
        require_few_characters(len(value), where)
    return as_text(value, where)


def require_few_characters(count: int, where: str) -> None:
    if count > MOST_CHARACTERS:
        raise InvalidInput(f"{where} has {count:,} characters, and the limit is {MOST_CHARACTERS:,}; split it")


def as_pair(value: object, where: str, example: str = "(query, passage)") -> tuple[str, str]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or len(items) != 2:
        found = f"{len(items)} items" if isinstance(items, list | tuple) else type(items).__name__
        raise InvalidInput(f"{where} must be two texts, such as {example}, not {found}")
    return as_text(items[0], f"{where}[0]"), as_text(items[1], f"{where}[1]")
