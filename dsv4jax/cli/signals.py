"""The signals that stop a server."""

import os
import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def exit_on_signal() -> None:
    """Makes the next SIGTERM or SIGINT end the process at once, whatever its threads are doing."""
    for number in STOP_SIGNALS:
        # The kernel never applies a default action to process 1, which is what a container's command is.
        signal.signal(number, _exit if os.getpid() == 1 else signal.SIG_DFL)


def _exit(number: int, frame: object) -> None:
    os._exit(128 + number)
