"""`Session.generate`: new text for each text."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, TypedDict

import numpy as np

from trtfuse.passes.ir.packing import CU_SEQLENS
from trtfuse.passes.ir.steps import INPUT_IDS

from ...errors import InvalidInput, one_line
from ...formats.search_settings import SearchSettings, search_settings
from ...options import Progress, silent
from ...text.decoding import Detokenizer
from ...text.tokenizing import Tokenizer, as_whole_text
from ..enforce import enforce_on_packed
from ..generation.backend import EncoderDecoder
from ..generation.batch import Job
from ..search.start import start_search
from .call import checked, require_progress
from .runner import chunks_of

_TAKE_A_TOKEN = ("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")


class Details(TypedDict):
    text: str
    ids: list[int]
    score: float


class TextGenerator:
    """Threads may share one. Their texts are then decoded in one batch."""

    def __init__(self, backend: EncoderDecoder) -> None:
        assert backend.metadata.text is not None
        self._backend, self._spec = backend, backend.metadata.text
        self._detokenizer = Detokenizer(self._spec)
        longest = backend.metadata.interface.longest
        self._tokenizer = functools.cache(functools.partial(Tokenizer, self._spec, longest))

    def generate(
        self, texts: Iterable[str], given: Mapping[str, Any], truncation: bool | None, progress: Progress = silent
    ) -> list[list[Details]]:
        """For each text, its `num_return_sequences` results."""
        items = checked(texts, "texts", as_whole_text)
        require_progress(progress)
        tokenizer = self.tokenizer(truncation)
        settings = self.settings(given, tokenizer)
        total = len(items) if isinstance(items, Sized) else 0
        results: list[list[Details]] = []
        for chunk in chunks_of(items):
            jobs = self.jobs([tokens.ids for tokens in tokenizer.encode(chunk)], settings, len(results))
            results += self.run(jobs, len(results), lambda done: progress("Generating", done, total))
        return results

    def tokenizer(self, truncation: bool | None) -> Tokenizer:
        return self._tokenizer(truncation=not self._spec.refuses_longer if truncation is None else truncation)

    def settings(self, given: Mapping[str, Any], tokenizer: Tokenizer) -> SearchSettings:
        with_ids = dict(given)
        for name in _TAKE_A_TOKEN:
            if isinstance(token := given.get(name), str):
                with_ids[name] = tokenizer.token_id(token)
                if with_ids[name] is None:
                    raise InvalidInput(f"{name} is {one_line(repr(token), 60)}, which is no token of the vocabulary")
        shape = self._backend.generation
        return search_settings(shape.config, with_ids, shape.vocabulary, shape.longest_output)

    def jobs(self, sources: Sequence[list[int]], settings: SearchSettings, first: int = 0) -> list[Job]:
        """`first` is the index of the first among the call's texts."""
        interface = self._backend.metadata.interface
        table = next(spec.limit for spec in interface.inputs if spec.name == INPUT_IDS)
        for index, ids in enumerate(sources, first):
            if not ids:
                raise InvalidInput(f"texts[{index}] has no token, so there is nothing to generate from")
            if table and max(ids) >= table:
                raise InvalidInput(f"texts[{index}] has the token {max(ids)}, and the model knows only {table}")
        lengths = [len(ids) for ids in sources]
        packed = {INPUT_IDS: np.concatenate(sources), CU_SEQLENS: np.cumsum([0, *lengths])}
        enforce_on_packed(interface, packed, lengths)
        return [Job(ids, start_search(settings, ids)) for ids in sources]

    def run(self, jobs: Sequence[Job], first: int, on_progress: Callable[[int], None]) -> list[list[Details]]:
        """Another thread may give the jobs up, which `on_progress` must then answer by raising."""
        longest_first = sorted(jobs, key=lambda job: -len(job.source))  # a batch is padded to its longest text
        self._backend.scheduler.run(longest_first, lambda done: on_progress(first + done))

        results = []
        for index, job in enumerate(jobs, first):
            if job.error:
                raise type(job.error)(f"texts[{index}] failed: {job.error}")
            found = job.search.results()
            texts = self._detokenizer.decode([hypothesis.ids for hypothesis in found])
            results.append([Details(text=text, ids=own.ids, score=own.score) for text, own in zip(texts, found)])
        return results


def in_callers_form(results: list[list[Details]], details: bool) -> list[Any]:
    shown = [[one if details else one["text"] for one in own] for own in results]
    return [own if len(own) > 1 else own[0] for own in shown]


def take_truncation(parameters: dict[str, Any]) -> bool | None:
    """Remove it from a request's parameters, which leaves the settings of the search."""
    if not isinstance(truncation := parameters.pop("truncation", None), bool | None):
        raise InvalidInput(f"truncation must be true or false, not {one_line(repr(truncation), 60)}")
    return truncation
