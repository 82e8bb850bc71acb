"""Turn generated ids into text, as `batch_decode(ids, skip_special_tokens=True)` of `transformers` does."""

from collections.abc import Sequence

from .pieces import Joiner
from .spec import TextSpec
from .tokenizing import parse_tokenizer

# What `clean_up_tokenization_spaces` takes the spaces out of, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Detokenizer:
    """Threads may share one, since a call changes nothing in it."""

    def __init__(self, spec: TextSpec) -> None:
        self._tokenizer = parse_tokenizer(spec.tokenizer)
        self._joiner = Joiner(spec.pieces, self._tokenizer.get_vocab(), spec.special_ids) if spec.pieces else None
        self._cleans_spaces = spec.cleans_spaces

    def decode(self, sequences: Sequence[Sequence[int]], skips_special: bool = True) -> list[str]:
        """An id past the vocabulary, where a model's table is larger, gives no text."""
        rows = [[int(number) for number in ids] for ids in sequences]
        if self._joiner:
            return [self._cleaned(self._joiner.join(ids, skips_special)) for ids in rows]
        return [self._cleaned(text) for text in self._tokenizer.decode_batch(rows, skip_special_tokens=skips_special)]

    def _cleaned(self, text: str) -> str:
        if self._cleans_spaces:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text
