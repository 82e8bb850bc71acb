"""Split texts and join tokens with SentencePiece models, as `transformers` does for a tokenizer that is only those.

The `sentencepiece` package itself runs them. The Unigram model of `tokenizers` breaks a tie between two splits in
another way, as in a long row of dots.
"""

import base64
import re
from collections.abc import Collection, Iterable
from typing import Any

from ..errors import Error, Unsupported, one_line
from .spec import Pieces

_LANGUAGE_CODE = re.compile(r">>.*?<<", re.DOTALL)  # such as >>fr<<, which chooses the language to translate into
_WORD_START = "▁"


class Splitter:
    """From a text to the tokens that the vocabulary is asked for."""

    def __init__(self, pieces: Pieces, splits_special_tokens: bool) -> None:
        self._model = _load(pieces.source)
        self._added = {} if splits_special_tokens else {token.content: token for token in pieces.added}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def split(self, text: str) -> list[str]:
        parts = self._pattern.split(text) if self._added else [text]  # text, added token, text, ..., text
        for index in range(1, len(parts), 2):
            token = self._added[parts[index]]
            if token.strips_left:
                parts[index - 1] = parts[index - 1].rstrip()
            if token.strips_right:
                parts[index + 1] = parts[index + 1].lstrip()
        tokens: list[str] = []
        for index, part in enumerate(parts):
            tokens += [part] if index % 2 else self._pieces(part)
        return tokens

    def join(self, tokens: list[str]) -> str:
        return str(self._model.decode_pieces(tokens))

    def _pieces(self, text: str) -> list[str]:
        if code := _LANGUAGE_CODE.match(text):
            return [code.group(), *self._model.encode(text[code.end() :], out_type=str)]
        return list(self._model.encode(text, out_type=str))


class Joiner:
    """From a model's ids to text. `vocabulary` is that of the source texts."""

    def __init__(self, pieces: Pieces, vocabulary: dict[str, int], special_ids: Collection[int]) -> None:
        self._model = _load(pieces.target or pieces.source)
        self._special_ids = set(special_ids)
        self._special_tokens = {token for token, number in vocabulary.items() if number in self._special_ids}
        # An id that the vocabulary lacks is read as one of the SentencePiece model's own.
        self._tokens = {number: self._model.id_to_piece(number) for number in range(self._model.get_piece_size())}
        self._tokens |= {number: token for token, number in (pieces.target_vocabulary or vocabulary).items()}
        self._tokens |= {vocabulary[token.content]: token.content for token in pieces.added}

    def join(self, ids: Iterable[int], skips_special: bool = True) -> str:
        skipped = self._special_ids if skips_special else ()
        tokens = [self._tokens[number] for number in ids if number in self._tokens and number not in skipped]
        text, start = "", 0
        for index, token in enumerate(tokens):
            if token in self._special_tokens:  # even if those are skipped, the target's vocabulary has another id
                text += f"{self._model.decode_pieces(tokens[start:index])}{token} "
                start = index + 1
        text += self._model.decode_pieces(tokens[start:])
        return text.replace(_WORD_START, " ").strip()


def _load(stored: str) -> Any:
    try:
        import sentencepiece
    except ImportError:
        cause = "this model's tokenizer is a SentencePiece model, and the package that runs those is not installed"
        raise Unsupported(f"{cause}; run pip install sentencepiece") from None
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(stored))
    except (RuntimeError, ValueError) as error:
        raise Error(f"the tokenizer's SentencePiece model cannot be read: {one_line(error, 150)}") from None
