"""Threads for the work that would block the event loop, such as tokenizing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class Lane:
    """Calls take turns, first come first served."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        # A call waits here and not in the pool, which would keep its arguments even after it is cancelled.
        self._turns = asyncio.Semaphore(threads)

    async def run(self, work: Callable[..., Result], *arguments: object) -> Result:
        async with self._turns:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
