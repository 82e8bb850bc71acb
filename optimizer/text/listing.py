"""List the tokens that a model reads for a text, with where each stands in it. Nothing is truncated."""

import itertools
from collections.abc import Sequence
from typing import TypedDict

import tokenizers

from .chat import ChatTemplate
from .pieces import Splitter
from .spec import TextSpec
from .tokenizing import set_up_tokenizer, tokenizer_errors


class ListedToken(TypedDict):
    """`start` and `stop` count bytes of UTF-8. They are None for a token that has no known place in the text."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class TokenLister:
    """Threads may share one."""

    def __init__(self, spec: TextSpec) -> None:
        self._tokenizer = set_up_tokenizer(spec, None)
        self._splitter = Splitter(spec.pieces, spec.splits_special_tokens) if spec.pieces else None
        self._template = ChatTemplate(spec.chat) if spec.chat else None

    def tokens(self, texts: Sequence[str], prompt: str, adds_special: bool) -> list[list[ListedToken]]:
        """The places count the prompt in front of each text. A chat template counts as special tokens."""
        if self._template and adds_special:
            framed, adds_special = [self._template.render(text, prompt) for text in texts], False
        else:
            framed = [prompt + text for text in texts]
        encodings = self._encodings(framed, adds_special)
        return [self._listed(text, encoding) for text, encoding in zip(framed, encodings)]

    def first_tokens(self, texts: Sequence[str], count: int) -> list[str]:
        """Each text up to the end of its first `count` tokens."""
        starts = []
        for text, encoding in zip(texts, self._encodings(texts, adds_special=False)):
            if len(encoding) <= count:
                starts.append(text)
            elif self._splitter:
                starts.append(self._splitter.join(encoding.tokens[:count]))
            else:
                last = encoding.token_to_chars(count - 1)  # all of a long text's offsets would hold the GIL for seconds
                assert last is not None
                starts.append(text[: last[1]])
        return starts

    def _encodings(self, texts: Sequence[str], adds_special: bool) -> list[tokenizers.Encoding]:
        with tokenizer_errors():
            given = [self._splitter.split(text) for text in texts] if self._splitter else texts
            return list(self._tokenizer.encode_batch(given, bool(self._splitter), adds_special))

    def _listed(self, text: str, encoding: tokenizers.Encoding) -> list[ListedToken]:
        byte_at: Sequence[int] = range(len(text) + 1)
        if not text.isascii():
            byte_at = list(itertools.accumulate((len(character.encode()) for character in text), initial=0))
        listed = []
        for number, is_special, (start, stop) in zip(encoding.ids, encoding.special_tokens_mask, encoding.offsets):
            if is_special or self._splitter:
                token = str(self._tokenizer.id_to_token(number))
                listed.append(ListedToken(id=number, text=token, special=bool(is_special), start=None, stop=None))
            else:
                token, start, stop = text[start:stop], byte_at[start], byte_at[stop]
                listed.append(ListedToken(id=number, text=token, special=False, start=start, stop=stop))
        return listed
