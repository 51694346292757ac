"""Threads for a request's blocking work. Jobs queue by size, so none delays a far smaller one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")

LARGE, HUGE = 1 << 16, 1 << 20  # In characters or tokens. An agent's history is between the two.
# Few, since each job competes with every stream for the GIL, and with the stages for cores.
_POOLS = [ThreadPoolExecutor(count, "request") for count in (4, 2, 1)]


async def in_thread(size: int, work: Callable[..., _T], *args: Any) -> _T:
    """`size` is roughly how many characters or tokens `work` handles."""
    pool = _POOLS[(size >= LARGE) + (size >= HUGE)]
    return await asyncio.get_running_loop().run_in_executor(pool, work, *args)


async def in_thread_if_large(size: int, work: Callable[..., _T], *args: Any) -> _T:
    return await in_thread(size, work, *args) if size >= LARGE else work(*args)
