"""Runs a JSON Lines file of requests. Run it again to resume, or to retry the lines that failed.

python -m dsv4jax.offline --model nano --input requests.jsonl --output results.jsonl
"""

import asyncio
import contextlib
import gc
import sys
from pathlib import Path
from typing import BinaryIO

from absl import app, flags
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli.command import command
from dsv4jax.offline import jsonl
from dsv4jax.server.service import Service

flags.adopt_module_key_flags(engine_flags)
_INPUT = flags.DEFINE_string("input", None, "One request a line: a bare body, or OpenAI's batch form.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "One result a line, in the order they finish.", required=True)
_NAME = flags.DEFINE_string("served_model_name", None, "The name that requests use. The default is --model.")


def _run(lines: list[jsonl.Line], total: int, output: BinaryIO, console: Console) -> int:
    """Returns how many lines failed."""
    model = engine_flags.model_from_flags()
    engine = engine_flags.engine_from_flags(model)
    engine_flags.warm_up_from_flags(engine)
    service = Service(
        engine, _NAME.value or engine_flags.MODEL.value, is_0731=model.config.dspark_block_size is not None
    )
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    task = progress.add_task("Requests", total=total, completed=total - len(lines))
    failed = 0

    def report(record: jsonl.Record) -> None:
        nonlocal failed
        progress.advance(task)
        if record["error"]:
            failed += 1
            console.print(f"{_INPUT.value}, line {record['line']}: {record['error']['message']}")

    # Tracing leaves a great many objects, which every full collection would walk while the devices wait.
    gc.collect()
    gc.freeze()
    engine.start()
    with contextlib.closing(engine), contextlib.closing(service), progress:
        asyncio.run(jsonl.run(service, lines, output, report))
    return failed


@command
def main() -> int:
    engine_flags.refuse_several_hosts()
    flags.FLAGS.set_default("max_queue", sys.maxsize)  # the run keeps only a few lines open, but each may have any `n`
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        lines = jsonl.read_lines(Path(_INPUT.value))
        with jsonl.resume(Path(_OUTPUT.value), lines) as (output, todo):
            failed = _run(todo, len(lines), output, console) if todo else 0
    except KeyboardInterrupt:
        console.print("Interrupted; run the same command to resume")
        return 130
    done = f"{len(lines) - failed} of {len(lines)} results are in {_OUTPUT.value}"
    console.print(f"{done} ({len(lines) - len(todo)} from earlier runs); {failed} failed")
    return 2 if failed else 0


if __name__ == "__main__":
    app.run(main)
