"""How many CPU cores this process may use."""

import functools


@functools.cache
def usable_cores() -> int:
    """The fewer of those that it may run on and those that its container's CPU quota pays for."""
    from loky import cpu_count

    return cpu_count()
