"""The thread that runs the engine's steps: its watchdog, and how it stops when the process exits."""

import atexit
import dataclasses
import functools
import logging
import signal
import sys
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

_EXIT_GRACE_S = 5  # how long the exit waits for a step that already counts as hung
_EXIT_POLL_S = 0.1
_EXIT_POLLS_BEFORE_NOTICE = 10


@dataclasses.dataclass(frozen=True)
class StepHooks:
    """What a `StepThread` calls in its engine."""

    await_work: Callable[[], bool]  # blocks until there is a step to run, or returns False to end the thread
    step: Callable[[], None]
    fail: Callable[[str], None]  # takes the reason
    is_compiling: Callable[[], bool]
    wind_down: Callable[[], None]  # makes `await_work` return False soon, and does not block


class StepThread(threading.Thread):
    """Runs steps until the engine has no use for it, and reports one that raises or hangs.

    It is a daemon, so that neither an engine left open nor a hung step keeps the process alive. But the interpreter
    stops a daemon wherever it stands, and inside XLA that crashes the process. So an exit handler joins it first.

    Args:
        hooks: What it calls.
        timeout_s: A step that takes longer, apart from compiling, has hung.
    """

    def __init__(self, hooks: StepHooks, timeout_s: float):
        super().__init__(name="dsv4jax-engine", daemon=True)
        self._hooks: StepHooks | None = hooks
        self._timeout_s = timeout_s
        self._current_step: object | None = None  # a new object for each, while it runs
        self._hung = False
        _register_exit_handler()

    def run(self) -> None:
        hooks = self._hooks
        assert hooks is not None
        stopped = threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(hooks, stopped), name="dsv4jax-watchdog", daemon=True)
        try:
            watchdog.start()
            while hooks.await_work():
                self._current_step = object()
                hooks.step()
                self._current_step = None
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            logger.exception("A step failed")
            hooks.fail(f"a step failed: {type(error).__name__}: {error}")
        finally:
            stopped.set()
            if watchdog.is_alive():
                watchdog.join()
            # This may be the last reference to the engine. Its arrays must go while the thread can still be joined.
            self._hooks = None

    def join_at_exit(self) -> None:
        """Winds the engine down and waits for its step, for as long as that compiles or does not count as hung."""
        hooks = self._hooks
        polls = 0
        waited_s = 0.0
        while self.is_alive():
            if hooks is not None:
                hooks.wind_down()
            self.join(_EXIT_POLL_S)
            polls += 1
            if polls == _EXIT_POLLS_BEFORE_NOTICE:
                logger.warning("Waiting for the engine's last step before the process exits; Ctrl-C ends it at once")
            if hooks is None or not hooks.is_compiling():
                waited_s += _EXIT_POLL_S
            if waited_s > _EXIT_GRACE_S + (0 if self._hung else self._timeout_s):
                logger.error("The process exits while a step still hangs")
                return

    def _watch(self, hooks: StepHooks, stopped: threading.Event) -> None:
        # It counts its own waits and not the clock, so that suspending the process does not look like a hang.
        tick_s = min(self._timeout_s / 4, 1)
        watched_step = None
        waited_s = 0.0
        while not stopped.wait(tick_s):
            step = self._current_step
            if step is None or step is not watched_step:
                watched_step = step
                waited_s = 0.0
            elif not hooks.is_compiling():
                waited_s += tick_s
            if waited_s >= self._timeout_s:
                self._hung = True
                logger.error("A step has hung for more than %g s", self._timeout_s)
                hooks.fail(f"a step has hung for more than {self._timeout_s:g} s")
                return


@functools.cache
def _register_exit_handler() -> None:
    # Exit handlers run last first. Registered this late, ours runs before the one in which JAX drops its backends.
    atexit.register(_join_step_threads)


def _join_step_threads() -> None:
    try:
        for thread in threading.enumerate():
            if isinstance(thread, StepThread):
                thread.join_at_exit()
    except KeyboardInterrupt:
        # The signal's default action ends the process with no clean-up that the step could trip over.
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
