"""Read a text of any length in overlapping windows, and keep track of where each token stands in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers

from ..errors import InvalidInput
from .spec import TextSpec
from .tokenizing import Text, Tokens, length_limit, set_up_tokenizer, tokenizer_errors

USUAL_STRIDE = 128  # the tokens that two windows share, as `transformers` uses that word
_LEAST_ROOM = 1 / 8  # of a window. With less for the context, a question would multiply the work many times.


@dataclass(slots=True, kw_only=True)
class Window(Tokens):
    """A part of `text`, with the special tokens and any question around it."""

    text: str
    first: int  # the index of the first token that is from the text
    offsets: np.ndarray  # [tokens from the text, 2]: the characters at which each starts and ends

    @property
    def own(self) -> slice:
        """The tokens that are from the text."""
        return slice(self.first, self.first + len(self.offsets))


class Windows:
    """The windows are those of `transformers` with `return_overflowing_tokens`. Threads may share one."""

    def __init__(self, spec: TextSpec, longest: int | None) -> None:
        self._spec, self._limit = spec, length_limit(spec, longest)
        self.tokenizer = set_up_tokenizer(spec, None)

    def of_texts(self, texts: Sequence[Text], stride: int | None, most_tokens: int | None = None) -> list[list[Window]]:
        """A text with no token has no window. Of a question and its context, the context is the text.

        It refuses texts whose windows together would have more than `most_tokens`.
        """
        # Models that pad on the left are trained with the question last.
        given = [text[::-1] if isinstance(text, tuple) and self._spec.pads_on_left else text for text in texts]
        with tokenizer_errors():
            encodings = self.tokenizer.encode_batch(given)
        found: list[list[Window]] = [[] for _ in texts]
        tokens = 0
        for own, text, encoding in zip(found, texts, encodings):
            for window in self._windows(text, encoding, stride):
                own.append(window)
                tokens += len(window.ids)
                if most_tokens and tokens > most_tokens:
                    raise InvalidInput(f"the windows have over {most_tokens:,} tokens; lower the stride, or send less")
        return found

    def _windows(self, item: Text, encoding: tokenizers.Encoding, stride: int | None) -> Iterator[Window]:
        text = item if isinstance(item, str) else item[1]
        sequence = 0 if isinstance(item, str) or self._spec.pads_on_left else 1
        sequences, ids = encoding.sequence_ids, encoding.ids
        if not (count := sequences.count(sequence)):
            return
        type_ids = encoding.type_ids if self._spec.gives_type_ids else [0] * len(ids)
        first = sequences.index(sequence)
        end = first + count
        for start, stop in self._ranges(count, len(ids) - count, stride, item):
            own = slice(first + start, first + stop)
            window_ids, window_types = (row[:first] + row[own] + row[end:] for row in (ids, type_ids))
            # All of a long text's offsets at once would hold the GIL for seconds.
            offsets = np.array([encoding.token_to_chars(index) for index in range(own.start, own.stop)], np.int32)
            yield Window(window_ids, window_types, text=text, first=first, offsets=offsets)

    def _ranges(self, count: int, others: int, stride: int | None, item: Text) -> list[tuple[int, int]]:
        """Which of a text's `count` tokens go into each window, beside `others` that are in all."""
        if self._limit is None or count + others <= self._limit:
            return [(0, count)]
        room = self._limit - others
        if room < max(1, _LEAST_ROOM * self._limit):
            what = "the special tokens" if isinstance(item, str) else f"the question that starts {item[0][:60]!r}"
            fault = f"{what} would take {others} of the model's {self._limit} tokens"
            raise InvalidInput(f"{fault}, which leaves too few for the text; shorten the question")
        if stride is None:
            stride = min(USUAL_STRIDE, room // 2)
        elif stride >= room:
            raise InvalidInput(f"stride is {stride}, and a window has room for {room} tokens of the text; lower it")
        return [(start, min(start + room, count)) for start in range(0, count - stride, room - stride)]
