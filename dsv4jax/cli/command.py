"""Runs a command: parses its flags, shows its help, and reports bad input in one line."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

from absl import app, flags

from dsv4jax.cli import arguments
from dsv4jax.engine.request import EngineFailed

type Main = Callable[[list[str]], int]

BAD_INPUT = (ValueError, OSError, EngineFailed)  # these are reported without a stack trace


def command(body: Callable[[], int | None]) -> Main:
    """Makes a `main` for `run` or `absl.app.run`, from a function that returns its exit status if that is not 0."""

    @functools.wraps(body)
    def main(argv: list[str]) -> int:
        if len(argv) > 1:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}; this command takes only flags, listed by --help")
        try:
            return body() or 0
        except BAD_INPUT as error:
            print(f"Error: {error}", file=sys.stderr)
            return 1

    return main


def run(main: Main, argv: list[str] | None = None) -> None:
    """Runs `main` and exits, like `absl.app.run`, but also takes dashes in flags and vLLM's spellings.

    Args:
        main: A function that `command` made.
        argv: The program's name and its arguments. The default is `sys.argv`.
    """
    app.run(main, argv=argv, flags_parser=functools.partial(_parse, sys.modules[main.__module__]))


def _parse(module: ModuleType, argv: list[str]) -> list[str]:
    program, *words = argv
    if "--help" in words or "-h" in words:
        print(module.__doc__, flags.FLAGS.module_help(module), sep="")
        sys.exit(0)
    try:
        words = flags.FLAGS.read_flags_from_files(words)
        translation = arguments.translate(words, flags.FLAGS)
        remaining = flags.FLAGS([program, *translation.arguments])
    except (ValueError, flags.Error) as error:
        sys.exit(f"Error: {error}\n--help lists the flags.")
    for note in translation.notes:
        print(note, file=sys.stderr)
    return remaining
