"""What the commands share: they take flags only, and report bad input in one line."""

import sys
from collections.abc import Callable

from absl import app

from dsv4jax.engine.request import EngineFailed


def command(body: Callable[[], int | None]) -> Callable[[list[str]], int]:
    """Makes a `main` for `absl.app.run` of a function that returns its exit status, if that is not 0."""

    def main(argv: list[str]) -> int:
        if len(argv) > 1:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}; this command takes only flags, listed by --help")
        try:
            return body() or 0
        except (ValueError, OSError, EngineFailed) as error:
            print(f"Error: {error}", file=sys.stderr)
            return 1

    return main
