"""Run any number of texts: tokenize a chunk at a time, batch by tokens, and put the results back in order."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from trtfuse.passes.ir.packing import CU_SEQLENS

from ...errors import Error, Unsupported
from ...formats.profiles import axis_ranges
from ...formats.tasks import END_LOGITS, START_LOGITS
from ...formats.text_inputs import longest_text
from ...options import Progress, silent
from ...text.spec import DEFAULT_MODE, LACKS_TYPE_IDS, TextSpec
from ...text.tokenizing import Text, Tokenizer, Tokens, length_limit
from ...text.windows import Windows
from ..backends.base import Backend
from ..batching import (
    CPU_TOKENS,
    GPU_TOKENS,
    BatchLimits,
    batches_of_equal_work,
    batches_of_like_lengths,
    keep_cores_busy,
)
from ..bucketing import free_axes_of

# A chunk is tokenized and sorted as a whole. These bound the memory that it takes.
_CHUNK_TEXTS, _CHUNK_CHARACTERS = 2048, 2**21

Run = Callable[[Mapping[str, Any]], dict[str, np.ndarray]]
Encoded = TypeVar("Encoded")
Item = TypeVar("Item", bound=Text | Sequence[int])


class TextRunner:
    def __init__(self, backend: Backend, text: TextSpec, warns: bool = True) -> None:
        """With `warns`, it warns of a text that a profile cuts shorter than the model would."""
        interface, self._warns = backend.metadata.interface, warns
        self.spec, self._interface, self._map = text, interface, backend.map
        self._inputs = list(interface.padded_inputs or interface.inputs)
        ranges = [axis_ranges(profile, interface) for profile in backend.profiles]
        lengths = [axes["seq"].most for axes in ranges if "seq" in axes]
        self._longest = longest_text(self._inputs, max(lengths, default=interface.longest))
        # Nothing is known of a model that trtfuse did not write, so its rows are batched and never padded.
        free = {"batch"} if backend.metadata.target == "source" else free_axes_of(interface)
        self._rows, self._columns = (size if isinstance(size, int) else None for size in self._inputs[0].shape or ())
        self._budget = CPU_TOKENS if backend.device is None else GPU_TOKENS
        self._limits = BatchLimits(
            tokens=None if self._rows else self._budget,
            rows=self._rows or (None if "batch" in free else 1),
            is_packed=interface.packing is not None,
            columns=self._columns,
            mixes_lengths="seq" in free or self._columns is not None,
        )
        stays_packed = interface.packing is not None and not interface.pads_again
        self._pads_nowhere = stays_packed and backend.device is None and self._limits.rows is None
        self._cores = backend.jobs_at_once
        self._pads_on_left = -1 in interface.assumes.real_columns or (self._columns is not None and text.pads_on_left)
        # With a static length, one value for each token looks like a pooled vector of that width.
        self._by_token = {spec.name for spec in interface.outputs} - set(interface.pooled_outputs)
        self._by_token |= {START_LOGITS, END_LOGITS} if "answer" in backend.metadata.tasks else set()
        self._tokenizers: dict[tuple[str, bool | None, bool], Tokenizer] = {}

    @property
    def tokenizer(self) -> Tokenizer:
        return self.tokenizer_for(DEFAULT_MODE)

    def tokenizer_for(self, mode: str, truncation: bool | None = None, on_left: bool | None = None) -> Tokenizer:
        """`truncation` is as in `Tokenizer`, and `on_left` says where it cuts. None leaves each to the model."""
        mode = mode if mode in self.spec.modes else DEFAULT_MODE
        # Each is a copy of the vocabulary, so those that would behave alike are shared.
        truncation = None if truncation and not self.spec.refuses_longer else truncation
        on_left = self.spec.truncates_on_left if on_left is None or truncation is False else on_left
        if (key := (mode, truncation, on_left)) not in self._tokenizers:
            spec = replace(self.spec, truncates_on_left=on_left)
            self._tokenizers[key] = Tokenizer(spec, self._longest, self._warns, truncation, mode)
        return self._tokenizers[key]

    @property
    def longest_input(self) -> int | None:
        """In tokens."""
        return length_limit(self.spec, self._longest)

    @property
    def batch_tokens(self) -> int:
        """The tokens with which a call comes within a few percent of full speed."""
        return max(self._budget, self._budget * self._cores // 2)

    @functools.cached_property
    def windows(self) -> Windows:
        return Windows(self.spec, self._longest)

    def row_shape(self, output: str) -> list[int]:
        """Of an output's row for each token, or else for each text."""
        if output in self._by_token:
            return self._interface.rows_by_token[output]
        shape = next(spec.shape for spec in self._interface.outputs if spec.name == output)
        return [int(size or 0) for size in (shape or [])[1:]]

    def run(
        self, run: Run, outputs: Sequence[str], texts: Iterable[Text], prompt: str = "", progress: Progress = silent
    ) -> dict[str, np.ndarray]:
        """The `outputs`, each with a row for each text. A text that has no token gets zeros."""
        total, done = len(texts) if isinstance(texts, Sized) else 0, 0
        specs = [spec for spec in self._interface.outputs if spec.name in outputs]
        row_shapes = {spec.name: self.row_shape(spec.name) for spec in specs}
        results = {spec.name: np.zeros((total, *row_shapes[spec.name]), spec.dtype) for spec in specs}
        for rows in encoded_chunks(texts, functools.partial(self.tokenizer.encode, prompt=prompt)):
            start, stop = done, done + len(rows)
            if stop > total:  # a stream's length is not known
                for name in outputs:
                    results[name].resize((stop, *row_shapes[name]), refcheck=False)
            done += sum(not row.ids for row in rows)
            with contextlib.closing(self._run_batches(run, rows)) as batches:
                for batch, found in batches:
                    indices = [start + index for index in batch]
                    for name in outputs:
                        results[name][indices] = found[name][: len(batch)]
                        require_finite(name, found[name][: len(batch)], indices)
                    done += len(batch)
                    progress("Running texts", done, total)
        return results

    def each_row(
        self, run: Run, outputs: Sequence[str], rows: Sequence[Tokens]
    ) -> Generator[tuple[int, list[np.ndarray]], None, None]:
        """The index of each row that has tokens, in any order, with its own part of each output in float32."""
        with contextlib.closing(self._run_batches(run, rows)) as batches:
            for batch, found in batches:
                places = self._places([len(rows[index].ids) for index in batch])
                for line, (index, place) in enumerate(zip(batch, places)):
                    parts = [found[name][place if name in self._by_token else line] for name in outputs]
                    yield index, [np.asarray(part, np.float32) for part in parts]

    def _places(self, lengths: Sequence[int]) -> Sequence[slice | tuple[int, slice]]:
        """Where each sequence of a batch is, in an output that has a row for each token."""
        if self._interface.packing:
            return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
        if self._pads_on_left:
            return [(line, slice(-length, None)) for line, length in enumerate(lengths)]
        return [(line, slice(length)) for line, length in enumerate(lengths)]

    def _run_batches(
        self, run: Run, rows: Sequence[Tokens]
    ) -> Generator[tuple[list[int], Mapping[str, np.ndarray]], None, None]:
        """Each batch's indices and outputs. Closing it drops the batches that have not started, as after Ctrl-C."""
        batches = self._batches(rows)
        jobs = [[rows[index] for index in batch] for batch in batches]
        side_by_side = keep_cores_busy([sum(len(row.ids) for row in job) for job in jobs], self._cores)
        with contextlib.closing(self._map(lambda job: run(self._feed(job)), jobs, side_by_side)) as answers:
            yield from zip(batches, answers)

    def _batches(self, rows: Sequence[Tokens]) -> list[list[int]]:
        lengths = [len(row.ids) for row in rows]
        if self._pads_nowhere:
            return batches_of_equal_work(lengths, CPU_TOKENS, self._cores)
        return batches_of_like_lengths(lengths, self._limits)

    def require_one_type(self, rows: Sequence[Tokens]) -> None:
        if self.spec.lacks_type_ids and any(any(row.type_ids) for row in rows):
            raise Unsupported(f"this model takes no pairs, since {LACKS_TYPE_IDS}")

    def _feed(self, rows: list[Tokens]) -> dict[str, np.ndarray]:
        if (packing := self._interface.packing) is None:
            missing = self._rows - len(rows) if self._rows else 0  # a static batch is filled with its last row
            return self.padded(rows + [rows[-1]] * missing)
        self.require_one_type(rows)
        feed = {CU_SEQLENS: np.array([0, *itertools.accumulate(len(row.ids) for row in rows)], np.int32)}
        for spec in self._inputs:
            if spec.name != packing.dropped:
                values = itertools.chain.from_iterable(row.values(self.spec.inputs[spec.name]) for row in rows)
                feed[spec.name] = np.fromiter(values, spec.dtype)
        return feed

    def padded(self, rows: Sequence[Tokens]) -> dict[str, np.ndarray]:
        """The source's own inputs for these rows."""
        self.require_one_type(rows)
        interface, feed = self._interface, {}
        columns = self._columns or max(1, *(len(row.ids) for row in rows))
        for spec in self._inputs:
            role = self.spec.inputs[spec.name]
            padding = next((padding for padding in interface.paddings if padding.input == spec.name), None)
            fill = interface.assumes.pad_ids.get(spec.name, padding.value if padding else self.spec.pad_id)
            array = np.full((len(rows), columns), fill if role == "ids" else 0, np.int64)
            for line, row in zip(array, rows):
                start = columns - len(row.ids) if self._pads_on_left else 0
                line[start : start + len(row.ids)] = row.values(role)
            is_inverted = role == "mask" and padding is not None and padding.inverted
            feed[spec.name] = (1 - array if is_inverted else array).astype(spec.dtype)
        return feed


def encoded_chunks(texts: Iterable[Text], encode: Callable[[list[Text]], Encoded]) -> Iterator[Encoded]:
    """Each chunk's tokens. The next chunk is tokenized while the model runs."""
    chunks = chunks_of(texts)
    if (first := next(chunks, None)) is None:
        return
    rows = encode(first)
    for chunk in chunks:
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(encode, chunk)
            yield rows
        rows = coming.result()
    yield rows


def require_finite(output: str, rows: np.ndarray, indices: Sequence[int]) -> None:
    """One vector with a NaN would spoil a whole index, far from its cause."""
    if np.isfinite(rows).all():
        return
    text = min(index for index, row in zip(indices, rows) if not np.isfinite(row).all())
    advice = "if the model is in fp16 it overflowed, so make it with this text in --samples, or with --precision fp32"
    raise Error(f"output {output!r} holds inf or NaN for the text at index {text}; {advice}")


def chunks_of(texts: Iterable[Text]) -> Iterator[list[Text]]:
    return in_groups(texts, _CHUNK_TEXTS, _CHUNK_CHARACTERS)


def in_groups(texts: Iterable[Item], most_texts: int, most_characters: int) -> Iterator[list[Item]]:
    """A group ends with the text that reaches either limit."""
    chunk, characters = [], 0
    for text in texts:
        chunk.append(text)
        characters += size_of(text)
        if len(chunk) == most_texts or characters >= most_characters:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def size_of(text: Text | Sequence[int]) -> int:
    """The characters of a text or a pair, or the number of token ids."""
    return sum(map(len, text)) if isinstance(text, tuple) else len(text)
