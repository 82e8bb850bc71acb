"""The Prometheus metrics, under TEI's names. A label's value is always a word of ours."""

from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

_SECONDS = [0.0005 * 2**power for power in range(19)]
_COUNTS = [2**power for power in range(21)]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._count("te_request_count", "Requests whose inputs were counted", "method")
        self.successes = self._count("te_request_success", "Those that were answered", "method")
        self.failures = self._count("te_request_failure", "Requests that were refused, failed or given up", "err")
        self.embedded = self._count("te_embed_count", "Inputs to embed")
        self.predicted = self._count("te_predict_count", "Inputs for any other task")
        self.queue_size = Gauge("te_queue_size", "Inputs that wait for the model", registry=self._registry)
        self.duration = self._spread("te_request_duration", "Seconds from a request's start to its reply", _SECONDS)
        self.tokenizing = self._spread("te_request_tokenization_duration", "Seconds to tokenize it", _SECONDS)
        self.waiting = self._spread("te_request_queue_duration", "Seconds until its first input runs", _SECONDS)
        self.running = self._spread("te_request_inference_duration", "Seconds from then to its last result", _SECONDS)
        self.input_length = self._spread("te_request_input_length", "Tokens in an input", _COUNTS)
        self.batch_size = self._spread("te_batch_next_size", "Inputs in a batch", _COUNTS)
        self.batch_tokens = self._spread("te_batch_next_tokens", "Tokens in a batch", _COUNTS)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _count(self, name: str, meaning: str, *labels: str) -> Gauge:
        """A `Counter` would append "_total" to the name, which TEI's dashboards do not expect."""
        return Gauge(name, meaning, labels, registry=self._registry)

    def _spread(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, meaning, buckets=buckets, registry=self._registry)
