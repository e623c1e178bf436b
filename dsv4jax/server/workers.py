"""Threads for the slow parts of a request: parsing, tokenising and compiling grammars."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

# llguidance recurses along references. A chain of them within the size limits overflows the usual stack, which ends
# the process. Only the part of a stack that is used takes memory.
_STACK_BYTES = 128 * 2**20


class Workers:
    def __init__(self, count: int, name: str) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(count, name)

    async def run[T](self, function: Callable[..., T], *args: Any) -> T:
        usual = threading.stack_size(_STACK_BYTES)  # the pool starts its threads inside `submit`
        try:
            future = self._pool.submit(function, *args)
        finally:
            threading.stack_size(usual)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
