"""Shows the progress of the slow parts of start-up: as a bar on a terminal, and as log lines anywhere else."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

logger = logging.getLogger(__name__)

_LOG_EVERY_S = 10.0


@contextlib.contextmanager
def progress_bar(title: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the work by an amount, from any thread. Logs the time taken at the end.

    Args:
        title: What is being done, as in "Loading weights".
        total: The sum of all the amounts.
        show: Whether to show the progress meanwhile.
    """
    start_s = time.perf_counter()
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, disable=not (show and console.is_interactive))
    task = bar.add_task(title, total=total)

    def log_progress() -> None:
        logger.info("%s: %d%% after %.0f s", title, bar.tasks[0].percentage, time.perf_counter() - start_s)

    with contextlib.ExitStack() as stack:
        if show and console.is_interactive:
            stack.enter_context(bar)
        elif show:
            stack.enter_context(_repeating(log_progress))
        yield lambda amount: bar.advance(task, amount)
    logger.info("%s took %.1f s", title, time.perf_counter() - start_s)


@contextlib.contextmanager
def _repeating(report: Callable[[], None]) -> Iterator[None]:
    """Calls `report` now and then on a timer, since one compilation can take minutes without advancing anything."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(_LOG_EVERY_S):
            report()

    report()
    thread = threading.Thread(target=repeat, name="dsv4jax-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
