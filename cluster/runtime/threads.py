"""Blocking work for the runtime, on threads that requests cannot use up."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
_THREADS = ThreadPoolExecutor(32, "runtime")


async def in_thread(work: Callable[[*_Args], _T], *args: *_Args) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *args)
