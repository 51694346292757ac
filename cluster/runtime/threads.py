"""Blocking work for the runtime, on threads that requests cannot use up."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")
_THREADS = ThreadPoolExecutor(32, "runtime")


async def in_thread(work: Callable[..., _T], *args: Any) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *args)
