"""The model as the routes see it: its tasks, its prompts and its tokenizers."""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from ...errors import InvalidInput, Unsupported
from ...formats.tasks import Task, TaskName
from ...options import silent
from ...runtime.backends.base import Backend
from ...runtime.generation.backend import EncoderDecoder
from ...runtime.session import Session
from ...runtime.tasks.call import TextCall
from ...runtime.tasks.embed import Cut, Embedder
from ...runtime.tasks.generate import TextGenerator
from ...runtime.tasks.offered import task_for
from ...runtime.tasks.runner import TextRunner, require_finite
from ...text.decoding import Detokenizer
from ...text.listing import TokenLister
from ...text.spec import DEFAULT_MODE
from ...text.tokenizing import Text, Tokenizer, Tokens, as_text
from .options import ServerOptions

Input = Text | list[int]
Encode = Callable[[Sequence[Any]], list[list[Any]]]  # from some inputs to the rows of each, such as its windows
_PROBE = "Hello"
_TO_CUT = 'shorten it, or send "truncate": true'


class ServedModel:
    """Threads may share one. Whatever tokenizes or runs must be called off the event loop."""

    def __init__(self, backend: Backend, options: ServerOptions) -> None:
        self.metadata, self._options = backend.metadata, options
        if self.metadata.text is None:
            advice = "give its Hugging Face id, or optimize it from a folder that has its tokenizer.json"
            raise Unsupported(f"{options.model_id} has no tokenizer, and the server takes text; {advice}")
        if not self.metadata.methods:
            outputs = ", ".join(spec.name for spec in self.metadata.interface.outputs)
            advice = "for embeddings, give its source with --pooling"
            raise Unsupported(f"{options.model_id} gives {outputs}, which no route can answer with; {advice}")
        self.spec, self.runner = self.metadata.text, TextRunner(backend, self.metadata.text)
        self.generator = TextGenerator(backend) if isinstance(backend, EncoderDecoder) else None
        self._backend, self._embedder = backend, Embedder(self.metadata.precision)
        self.prompt(None)  # a default that the model cannot take would fail every request
        if self.flag_prompt and self.reads_windows:
            raise Unsupported(f"{options.model_id} points to places in a text, so it takes no default prompt")

    @functools.cached_property
    def _call(self) -> TextCall:
        """A model that generates needs none, and its session would read the tokenizer once more."""
        return TextCall(self.runner, Session(self._backend).run, silent)

    @functools.cached_property
    def lister(self) -> TokenLister:
        return TokenLister(self.spec)

    @functools.cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.spec)

    @property
    def longest(self) -> int | None:
        """The most tokens of an input."""
        return self.runner.longest_input

    @property
    def truncates(self) -> bool:
        """Whether a longer input is cut, unless its request says otherwise."""
        asked = self._options.auto_truncate
        return not self.spec.refuses_longer if asked is None else asked

    @property
    def reads_windows(self) -> bool:
        """Whether it takes a text of any length, a part at a time."""
        return self.has("entities") or self.has("answer")

    @property
    def flag_prompt(self) -> str:
        """The default that the server was given, for a task to which the checkpoint's own does not apply."""
        return "" if self.prompt_choice(None) == (None, None) else self.prompt(None)

    def has(self, method: TaskName) -> bool:
        return method in self.metadata.methods

    def task(self, method: TaskName) -> Task:
        return task_for(self.metadata, method)

    def prompt_choice(self, name: str | None) -> tuple[str | None, str | None]:
        """The `prompt_name` and the `prompt` that a request with this name comes to."""
        return (name, None) if name is not None else (self._options.default_prompt_name, self._options.default_prompt)

    def prompt(self, name: str | None) -> str:
        return as_text(self.spec.prompt(*self.prompt_choice(name)), "the prompt")

    def cut(self, normalize: bool, dimensions: int | None) -> Cut:
        return self._embedder.cut(self.task("embed"), self._call, normalize, dimensions)

    def encoder(self, prompt: str, truncate: bool | None, on_left: bool | None, mode: str = DEFAULT_MODE) -> Encode:
        """It gives each input one row, or none if it has no token."""

        def encode(inputs: Sequence[Input]) -> list[list[Tokens]]:
            tokenizer = self.runner.tokenizer_for(mode, self._truncation(truncate), on_left)
            of_texts = iter(tokenizer.encode([one for one in inputs if not isinstance(one, list)], prompt, _TO_CUT))
            rows = [tokenizer.from_ids(one, _TO_CUT) if isinstance(one, list) else next(of_texts) for one in inputs]
            self.runner.require_one_type(rows)
            return [[row] if row.ids else [] for row in rows]

        return encode

    def source_tokenizer(self, truncation: bool | None) -> Tokenizer:
        """That of a model that generates."""
        assert self.generator is not None
        return self.generator.tokenizer(self._truncation(truncation))

    def run_rows(
        self, outputs: Sequence[str], rows: Sequence[Tokens]
    ) -> Generator[tuple[int, list[np.ndarray]], None, None]:
        return self.runner.each_row(self._call.run, outputs, rows)

    def warm_up(self) -> None:
        """So that the first client waits for nothing to load, and a model that cannot run is never served."""
        self.probe()
        if self.generator:
            return
        self.probe(tokens=self.runner.batch_tokens // 16)  # enough to be spread over the cores
        if self.reads_windows:
            self.runner.windows.of_texts([], stride=None)  # it has a tokenizer of its own to load
        if self.has("embed"):
            with contextlib.suppress(Unsupported):
                self.cut(normalize=False, dimensions=1)

    def probe(self, tokens: int = 0) -> None:
        """Run a text of our own, in as many copies as make over so many `tokens`, and raise if that fails."""
        with contextlib.suppress(InvalidInput):  # a model may refuse so short a text
            if self.generator:
                self.generator.generate([_PROBE], {"max_new_tokens": 2}, self._options.auto_truncate)
                return
            outputs = [self.task(method).output for method in self.metadata.methods]
            (row,) = self.runner.tokenizer_for(DEFAULT_MODE, self._options.auto_truncate).encode([_PROBE])
            for _, parts in self.run_rows(outputs, [row] * min(tokens // max(len(row.ids), 1) + 1, 4096)):
                for name, part in zip(outputs, parts):
                    require_finite(name, part[None], [0])

    def _truncation(self, asked: bool | None) -> bool | None:
        return self._options.auto_truncate if asked is None else asked
