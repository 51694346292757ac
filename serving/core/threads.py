"""Threads for a request's blocking work. Large jobs queue apart, and delay no small one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")

LARGE = 1 << 16  # In characters or tokens.
# Few, since each job competes with every stream for the GIL, and with the stages for cores.
_FOR_SMALL, _FOR_LARGE = ThreadPoolExecutor(4, "small-job"), ThreadPoolExecutor(2, "large-job")


async def in_thread(size: int, work: Callable[..., _T], *args: Any) -> _T:
    """`size` is roughly how many characters or tokens `work` handles."""
    pool = _FOR_LARGE if size >= LARGE else _FOR_SMALL
    return await asyncio.get_running_loop().run_in_executor(pool, work, *args)


async def in_thread_if_large(size: int, work: Callable[..., _T], *args: Any) -> _T:
    return await in_thread(size, work, *args) if size >= LARGE else work(*args)
