"""`Service`: all that the requests to one server share."""

import asyncio
import logging
from collections.abc import Generator, Sequence

import numpy as np

from ...errors import DeviceFault, RunFailed
from ...formats.generation import MOST_ROWS
from ...runtime.backends.base import Backend
from ...runtime.generation.backend import EncoderDecoder
from ...text.tokenizing import Tokens
from .batcher import Batcher
from .capacity import Capacity
from .lanes import Lane
from .metrics import Metrics
from .model import ServedModel
from .options import ServerOptions
from .refusals import Refusal, refusal_for

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, backend: Backend, options: ServerOptions) -> None:
        self.options, self.model = options, ServedModel(backend, options)
        self.model.warm_up()
        self.capacity, self.metrics = Capacity(options), Metrics()
        self.small_work = Lane("small", options.tokenization_workers)
        # One thread, so that one large text at a time is in memory as tokens. The tokenizer spreads over all cores.
        self.large_work = Lane("large", 1)
        # The scheduler fills its batch from threads that wait in it. These can fill one with a beam each.
        self.generating = Lane("generate", MOST_ROWS)
        # A larger batch would be little faster, and a small request would wait longer for its end.
        tokens = min(filter(None, (options.max_batch_tokens, self.model.runner.batch_tokens)))
        self.health = Health(self.model)
        if isinstance(backend, EncoderDecoder):
            backend.scheduler.on_failure = self.health.note_failure
        self.batcher = Batcher(self._run_rows, tokens, options.max_batch_requests, self.metrics)
        self.metrics.queue_size.set_function(self._waiting_inputs)

    def _run_rows(
        self, outputs: Sequence[str], rows: Sequence[Tokens]
    ) -> Generator[tuple[int, list[np.ndarray]], None, None]:
        """A failure is noted here too, since a device that hangs before it fails may have no client left to tell."""
        try:
            yield from self.model.run_rows(outputs, rows)
        except (RunFailed, DeviceFault) as error:
            self.health.note_failure(error)
            raise

    def _waiting_inputs(self) -> int:
        return self.capacity.inputs if self.model.generator else self.batcher.waiting_rows

    def close(self) -> None:
        self.batcher.close()
        for lane in (self.small_work, self.large_work, self.generating):
            lane.close()


class Health:
    """After a failed run, a text of our own shows whether the request or the device was at fault.

    That is needed since ONNX Runtime reports a fault of the GPU like any other error.
    """

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._fault: str | None = None  # the message of a `DeviceFault`, which nothing but a restart mends
        self._failures = self._failures_probed = 0
        self._probing = asyncio.Lock()

    def note_failure(self, error: BaseException) -> None:
        self._failures += 1
        if isinstance(error, DeviceFault) and self._fault is None:
            self._fault = str(error)
            logger.error("%s", refusal_for(error))

    def require_device(self) -> None:
        if self._fault is not None:
            raise refusal_for(DeviceFault(self._fault))

    async def require_healthy(self) -> None:
        async with self._probing:
            self.require_device()
            if (failures := self._failures) == self._failures_probed:
                return
            try:
                await asyncio.to_thread(self._model.probe)
            except Exception as error:
                self.note_failure(error)
                raise Refusal(503, "Unhealthy", f"the model does not run: {refusal_for(error)}") from None
            self._failures_probed = failures
