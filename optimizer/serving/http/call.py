"""`Call`: the steps of one request that a route strings together. None of them blocks the event loop."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ...errors import Error, InvalidInput, Unsupported
from ...formats.search_settings import SearchSettings
from ...formats.tasks import TaskName
from ...runtime.tasks.generate import Details
from ...runtime.tasks.runner import in_groups, require_finite, size_of
from ...text.tokenizing import Tokens, require_few_characters
from .capacity import SMALL_MEMORY, Share
from .model import Encode, Input
from .refusals import Refusal
from .service import Service

Result = TypeVar("Result")

# Bytes of memory. A number is four as float32, and the rest as JSON.
NUMBER_BYTES, OBJECT_BYTES, _TOKEN_BYTES = 28, 400, 64
# Requests take turns at the tokenizer, with a group of inputs each.
_GROUP_INPUTS, _GROUP_CHARACTERS = 256, 2**17
_SMALL_CHARACTERS = 2**14  # they are tokenized in a few milliseconds


class Call:
    def __init__(self, service: Service, share: Share) -> None:
        self.model, self.options, self.share = service.model, service.options, share
        self._service, self._metrics = service, service.metrics
        self.method: str | None = None  # as TEI's metrics name it, once the inputs are counted
        self.tokens = 0

    def admit(self, name: str, inputs: Sequence[Input], is_single: bool = False) -> None:
        """Check the inputs, which the request has under that `name`, and take their places in the queue."""
        self.method = "single" if is_single else "batch"
        self._metrics.requests.labels(self.method).inc()
        if not inputs:
            raise Refusal(400, "Empty", f"{name} is empty")
        self.share.take_inputs(len(inputs))
        sizes = [size_of(one) for one in inputs]
        for index, size in enumerate(sizes):
            require_size(name if is_single else f"{name}[{index}]", size)
        if sum(sizes) > (most := self.options.most_characters):
            fault = f"with the query beside each text, the request has {sum(sizes):,} characters"
            raise Refusal(413, "Validation", f"{fault}, and the limit is {most:,}; split it")

    async def map(self, work: Callable[[list[Any]], list[Result]], inputs: Sequence[Input]) -> list[Result]:
        """A tokenizer's `work` on all inputs, a group at a time."""
        results: list[Result] = []
        for group in in_groups(inputs, _GROUP_INPUTS, _GROUP_CHARACTERS):
            results += await self._on_group(work, group)
        return results

    async def tokenize(self, inputs: Sequence[Input], encode: Encode) -> list[list[Any]]:
        """The rows of each input."""
        start, encoded = time.perf_counter(), []
        for group in in_groups(inputs, _GROUP_INPUTS, _GROUP_CHARACTERS):
            found = await self._on_group(encode, group)
            lengths = [sum(len(row.ids) for row in rows) for rows in found]
            self.share.take_memory(sum(lengths) * _TOKEN_BYTES)
            for length in lengths:
                self._metrics.input_length.observe(length)
            self.tokens += sum(lengths)
            encoded += found
        self._metrics.tokenizing.observe(time.perf_counter() - start)
        return encoded

    async def one_row_each(self, inputs: Sequence[Input], encode: Encode) -> list[Tokens]:
        encoded = await self.tokenize(inputs, encode)
        if [] in encoded:
            raise Refusal(400, "Empty", f"the input at index {encoded.index([])} has no token")
        return [rows[0] for rows in encoded]

    async def run(self, method: TaskName, rows: Sequence[Tokens], decode: Callable[..., Result]) -> list[Result]:
        """What `decode` makes of each row and its own part of the task's output."""
        found = await self.run_windows(method, [[row] for row in rows], decode)
        return [own[0] for own in found]

    async def run_windows(
        self, method: TaskName, encoded: Sequence[Sequence[Tokens]], decode: Callable[..., Result], *others: str
    ) -> list[list[Result]]:
        """As `run`, for inputs with any number of rows. `decode` also gets the outputs named `others`."""
        outputs = [self.model.task(method).output, *others]
        rows = list(itertools.chain.from_iterable(encoded))
        owners = [index for index, own in enumerate(encoded) for _ in own]

        def decode_if_finite(index: int, *parts: np.ndarray) -> Result:
            for name, part in zip(outputs, parts):
                require_finite(name, part[None], [owners[index]])
            return decode(rows[index], *parts)

        self._start(method, len(encoded))
        in_order = iter(await self._service.batcher.run(outputs, rows, decode_if_finite))
        return [[next(in_order) for _ in own] for own in encoded]

    async def generate(self, rows: Sequence[Tokens], settings: SearchSettings) -> list[list[Details]]:
        generator = self.model.generator
        assert generator is not None
        width = max(settings.num_beams, settings.num_return_sequences)
        self.share.take_memory(len(rows) * width * settings.max_new_tokens * _TOKEN_BYTES)
        if size := settings.encoder_no_repeat_ngram_size:  # each n-gram of a source is kept, as a tuple
            ngrams = sum(max(0, len(row.ids) - size + 1) for row in rows)
            self.share.take_memory(ngrams * (OBJECT_BYTES + 8 * size))
        self._start("generate", len(rows))
        jobs = await self.aside(generator.jobs, [row.ids for row in rows], settings)
        start, is_wanted = time.perf_counter(), True

        def require_wanted(_: int) -> None:
            if not is_wanted:
                raise Error("the client has gone")

        try:
            results = await self._service.generating.run(generator.run, jobs, 0, require_wanted)
        finally:
            is_wanted = False
            for job in jobs:
                job.is_done = True  # so that it leaves the batch at the next step
        self._metrics.running.observe(time.perf_counter() - start)
        return results

    async def aside(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Work that grows with the request. For a small one, handing it to a thread would take longer than doing it."""
        return work(*arguments) if self.share.memory <= SMALL_MEMORY else await self.in_thread(work, *arguments)

    async def in_thread(self, work: Callable[..., Result], *arguments: object) -> Result:
        lane = self._service.small_work if self.share.memory <= SMALL_MEMORY else self._service.large_work
        return await lane.run(work, *arguments)

    async def _on_group(self, work: Callable[[list[Any]], list[Result]], group: list[Input]) -> list[Result]:
        is_small = sum(map(size_of, group)) <= _SMALL_CHARACTERS
        lane = self._service.small_work if is_small else self._service.large_work
        try:
            return await lane.run(work, group)
        except (InvalidInput, Unsupported):
            raise
        except Error as error:
            raise Refusal(422, "Tokenizer", str(error)) from None

    def _start(self, method: TaskName, inputs: int) -> None:
        self._service.health.require_device()
        (self._metrics.embedded if method.startswith("embed") else self._metrics.predicted).inc(inputs)


def require_size(where: str, characters: int) -> None:
    if not characters:
        raise Refusal(400, "Empty", f"{where} is empty")
    require_few_characters(characters, where)
