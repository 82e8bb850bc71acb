"""Truncate very long texts to the same tokens as the library does, without its cost in time and memory."""

import re

import tokenizers

_CHARACTERS_A_TOKEN = 8  # more than most text has, so that the first try is usually long enough
_MARGIN = 256  # tokens between the last that is kept and the cut, which may split a word
_SPACE = re.compile(r"\s")


class Shortener:
    """`tokenizer` must not truncate."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, keeps_end: bool) -> None:
        self._tokenizer, self._keeps_end = tokenizer, keeps_end
        # Unigram splits each word as a whole, so a cut could change even the start of a very long one.
        self._needs_whole_words = keeps_end or isinstance(tokenizer.model, tokenizers.models.Unigram)

    def text(self, text: str, tokens: int) -> str:
        """A part of `text` that has over `tokens` tokens, and the same ones up to there. Or else all of it."""
        size = _first_size(tokens)
        while 2 * size < len(text):
            part = self._part(text, size)
            words = _encode(self._tokenizer, part).word_ids
            if self._keeps_end:
                words.reverse()
            if len(words) > tokens + _MARGIN and not (self._needs_whole_words and words[tokens] == words[-1]):
                return part
            size *= 4
        return text

    def pair(self, pair: tuple[str, str], tokens: int) -> tuple[str, str]:
        """Truncation favours the text that has more tokens, so that one must still have more afterwards."""
        first, second = pair
        if len(first) < len(second):
            second, first = self.pair((second, first), tokens)
        elif is_long(first, tokens):
            other = len(_encode(self._tokenizer, second))
            first = self.text(first, max(tokens, other))
        return first, second

    def _part(self, text: str, size: int) -> str:
        if not self._keeps_end:
            return text[:size]
        space = _SPACE.search(text, len(text) - size)  # a tokenizer reads from the left, so start where it would
        return text[space.start() :] if space else ""


def truncated_pair(
    tokenizer: tokenizers.Tokenizer, pair: tuple[str, str], limit: int, keeps_end: bool
) -> tokenizers.Encoding:
    """For two long texts. The library would also pair each piece that it cuts off one with each piece of the other."""
    first = _encode(tokenizer, pair[0])
    second = _encode(tokenizer, ("", pair[1]))  # as the second, for its type ids
    room = limit - tokenizer.num_special_tokens_to_add(is_pair=True)
    shorter, longer = (second, first) if len(first) > len(second) else (first, second)
    for_shorter = min(len(shorter), room // 2)
    for encoding, length in ((shorter, for_shorter), (longer, room - for_shorter)):
        for kept in (length + 1, length):  # the second cut discards the pieces of the first
            encoding.truncate(kept, direction="left" if keeps_end else "right")
    return tokenizer.post_process(first, second)


def are_both_long(pair: tuple[str, str], tokens: int) -> bool:
    return min(len(pair[0]), len(pair[1])) > _CHARACTERS_A_TOKEN * tokens


def is_long(text: str, tokens: int) -> bool:
    return len(text) > 2 * _first_size(tokens)


def _encode(tokenizer: tokenizers.Tokenizer, text: str | tuple[str, str]) -> tokenizers.Encoding:
    """As a batch of one, since `encode` holds the GIL, and with it every other thread."""
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def _first_size(tokens: int) -> int:
    return _CHARACTERS_A_TOKEN * (tokens + _MARGIN)
