"""Progress bars for the slow parts of start-up."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def progress_bar(title: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    columns, start = (*Progress.get_default_columns(), TimeElapsedColumn()), time.perf_counter()
    with Progress(*columns, console=Console(stderr=True), disable=not show) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)
    logger.info("%s took %.1f s", title, time.perf_counter() - start)
