"""Time several functions in turn, so that changes in clock speed or machine load affect them all alike."""

import time
from collections.abc import Callable, Mapping

import numpy as np


def interleaved(contenders: Mapping[str, Callable[[int], object]], runs: int, warm_up: int) -> dict[str, np.ndarray]:
    """The seconds of each run. A contender gets the run's number, and returns when its work is done."""
    for number in range(warm_up):
        for run in contenders.values():
            run(number)
    names, seconds = list(contenders), {name: np.zeros(runs) for name in contenders}
    for number in range(runs):
        for name in np.roll(names, number):  # vary the order
            start = time.perf_counter()
            contenders[name](number)
            seconds[name][number] = time.perf_counter() - start
    return seconds
