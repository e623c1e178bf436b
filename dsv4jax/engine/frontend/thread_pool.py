"""The threads on which llguidance runs. It releases the GIL while it compiles a grammar or computes a mask."""

import atexit
import concurrent.futures
import functools
import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from dsv4jax.engine.frontend.grammar_limits import MAX_COMPILE_STACK_BYTES

# Twice what a grammar's trial had. Only the part of a stack that is used takes memory.
_STACK_BYTES = 2 * MAX_COMPILE_STACK_BYTES
_FIRST_WAIT_S = 0.001
_POLL_S = 0.004
_EXIT_WAIT_S = 5

_stack_size_lock = threading.Lock()  # the size of new stacks is a setting of the whole process


class ThreadPool:
    """Runs functions on up to `size` threads with large stacks, which start when they are needed and never end.

    `ThreadPoolExecutor` would refuse work as soon as the main thread returns, while the engine may still be stepping.
    """

    def __init__(self, size: int, name: str):
        self._size = size
        self._name = name
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._cpu_clocks: list[Callable[[], float]] = []  # one for each thread
        atexit.register(self._finish)

    def submit[T](self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Queues a call. Any thread may use this."""
        future: Future[T] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if len(self._cpu_clocks) < min(len(self._unfinished), self._size):
            self._start_thread()
        self._tasks.put((future, functools.partial(function, *args)))
        return future

    def wait(self, futures: Collection[Future[Any]], cpu_s: float) -> float:
        """Waits until the futures are done, or until one of the threads has computed for `cpu_s` meanwhile.

        It counts CPU time so that a busy machine does not look like a slow grammar.

        Returns:
            How much of `cpu_s` has been used. It may be more than all.
        """
        unfinished = concurrent.futures.wait(futures, _FIRST_WAIT_S).not_done
        if not unfinished:
            return 0.0
        readings = [(clock, clock()) for clock in self._cpu_clocks]
        used_s = 0.0
        while unfinished and used_s < cpu_s:
            unfinished = concurrent.futures.wait(unfinished, _POLL_S).not_done
            used_s = max(clock() - before for clock, before in readings)
        return used_s

    def _start_thread(self) -> None:
        with _stack_size_lock:
            if len(self._cpu_clocks) == self._size:
                return
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            usual = threading.stack_size(_STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(usual)
            self._cpu_clocks.append(_cpu_clock(thread))

    def _work(self) -> None:
        while True:
            _run(*self._tasks.get())

    def _finish(self) -> None:
        """Lets the running calls end before the interpreter does, which would stop them in native code."""
        running = [future for future in list(self._unfinished) if not future.cancel()]
        concurrent.futures.wait(running, _EXIT_WAIT_S)


def _run[T](future: Future[T], function: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except BaseException as error:  # a panic in a Rust extension is not an Exception
        future.set_exception(error)


def _cpu_clock(thread: threading.Thread) -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid"):  # macOS
        return time.monotonic
    assert thread.ident is not None
    return functools.partial(time.clock_gettime, time.pthread_getcpuclockid(thread.ident))
