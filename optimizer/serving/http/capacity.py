"""Count what the requests in flight hold, and refuse one that would take too much. Only the event loop uses this."""

from dataclasses import dataclass
from typing import Self

from .options import ServerOptions
from .refusals import Refusal

_SMALL_INPUTS, SMALL_MEMORY = 32, 2**20  # of a small request


@dataclass
class Capacity:
    options: ServerOptions
    inputs: int = 0
    memory: int = 0  # bytes, by estimate


class Share:
    """One request's part of the capacity, which it gives back at the end of a `with` block."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._options = capacity, capacity.options
        self.inputs = self.memory = 0

    def require_count(self, count: int) -> None:
        """Of a request's inputs. A route calls this before any step that goes through them."""
        most = self._options.most_inputs
        if count > most:
            flag = "max-client-batch-size" if most == self._options.max_client_batch_size else "max-concurrent-requests"
            fault = f"the request has {count} inputs, and the limit is {most}"
            raise Refusal(422, "Validation", f"{fault}; split it, or raise --{flag}")

    def take_inputs(self, count: int) -> None:
        self.require_count(count)
        limit, others = self._options.max_concurrent_requests, self._capacity.inputs
        if others and others + count > _room(limit, is_small=count <= _SMALL_INPUTS):
            fault = f"the server has {others} of at most {limit} inputs in flight, and no room for {count} more"
            raise Refusal(429, "Overloaded", f"{fault}; retry later")
        self._capacity.inputs += count
        self.inputs += count

    def take_memory(self, size: int) -> None:
        """One request may take half, so that it never locks out all others."""
        limit = self._options.memory
        if self.memory + size > limit // 2:
            fault = f"the request and its reply would take {(self.memory + size) >> 20} MiB of memory"
            raise Refusal(413, "Validation", f"{fault}, and the limit is {limit >> 21} MiB; split it")
        if self._capacity.memory + size > _room(limit, is_small=self.memory + size <= SMALL_MEMORY):
            raise Refusal(429, "Overloaded", f"the requests in flight fill {limit >> 20} MiB of memory; retry later")
        self._capacity.memory += size
        self.memory += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._capacity.inputs -= self.inputs
        self._capacity.memory -= self.memory


def _room(limit: int, is_small: bool) -> int:
    """The last eighth is for small requests, which a few large ones could otherwise lock out."""
    return limit if is_small else limit - limit // 8
