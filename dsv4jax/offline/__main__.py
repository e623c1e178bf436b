"""Runs a JSON Lines file of requests. Run it again to resume, or to retry the lines that failed.

python -m dsv4jax.offline --model nano --input requests.jsonl --output results.jsonl
"""

import asyncio
import contextlib
import gc
import sys
from pathlib import Path

from absl import flags

from dsv4jax.checkpoint import hub
from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli.command import command, run
from dsv4jax.config import PRESETS
from dsv4jax.offline import batch, fingerprint
from dsv4jax.offline.requests import read_lines
from dsv4jax.offline.results import Record, ResultFile, Settings
from dsv4jax.progress import progress_bar
from dsv4jax.server.service import Service

_SOME_FAILED = 2
_INTERRUPTED = 130

flags.adopt_module_key_flags(engine_flags)
_INPUT = flags.DEFINE_string("input", None, "One request a line: a bare body, or OpenAI's batch form.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "One result a line, in the order they finish.", required=True)
_NAME = flags.DEFINE_string("served_model_name", None, "The name that requests use. The default is --model.")


def _settings() -> Settings:
    """Returns what changes the answers by more than rounding. The mesh, the kernels and drafting do not."""
    tokenizer = engine_flags.TOKENIZER.value
    adapter = engine_flags.ADAPTER.value
    return {
        "model": _NAME.value or engine_flags.MODEL.value,
        "revision": engine_flags.revision_from_flags(),
        "checkpoint": _checkpoint(),
        "adapter": fingerprint.of_adapter(Path(adapter)) if adapter else None,
        "random_weights": engine_flags.RANDOM_WEIGHTS.value,
        "config_overrides": engine_flags.overrides_from_flags() or None,
        "tokenizer": fingerprint.of_file(Path(tokenizer)) if tokenizer else None,
        "chat_encoder": engine_flags.chat_encoder_from_flags(),
        "dtype": engine_flags.DTYPE.value,
        "activations": engine_flags.ACTIVATIONS.value,
        "quantize_cache": engine_flags.QUANTIZE_CACHE.value,
    }


def _checkpoint() -> str:
    source = engine_flags.MODEL.value
    if hub.is_hub_id(source) or (source in PRESETS and engine_flags.RANDOM_WEIGHTS.value):
        return source  # a repository's content is named by its revision
    return fingerprint.of_checkpoint(hub.fetch(source, None))


def _run(results: ResultFile) -> int:
    """Loads the model and runs the lines that are left. Returns how many of them failed."""
    failed = 0
    settings = results.settings
    flags.FLAGS.activations = settings["activations"]  # a resumed run goes on as it began, on whatever GPU
    settings["activations"] = engine_flags.activations_from_flags(engine_flags.start_from_flags())
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(contextlib.closing(engine_flags.engine_from_flags()))
        results.start(engine.limits.max_context)
        engine_flags.warm_up_from_flags(engine)
        service = Service(engine, settings["model"], chat_encoder=settings["chat_encoder"])
        stack.callback(service.close)
        # Tracing leaves a great many objects, which every full collection would walk while the devices wait.
        gc.collect()
        gc.freeze()
        stack.callback(gc.unfreeze)
        engine.start()
        advance = stack.enter_context(progress_bar("Running requests", len(results.todo), show=True))

        def on_record(record: Record) -> None:
            nonlocal failed
            results.append(record)
            advance(1)
            if record["error"]:
                failed += 1
                _say(f"{_INPUT.value}, line {record['line']}: {record['error']['message']}")

        asyncio.run(batch.run(service, results.todo, on_record))
    return failed


def _say(text: str) -> None:
    print(text, file=sys.stderr)


@command
def main() -> int:
    engine_flags.refuse_several_hosts()
    flags.FLAGS.set_default("max_queue", sys.maxsize)  # the run keeps only a few lines open, but each may have any `n`
    failed = 0
    try:
        lines = read_lines(Path(_INPUT.value))
        with ResultFile(Path(_OUTPUT.value), lines, _settings()) as results:
            if results.todo:
                failed = _run(results)
            else:
                results.start(max_context=None)
    except KeyboardInterrupt:
        _say("Interrupted; run the same command to resume")
        return _INTERRUPTED
    done = f"{len(lines) - failed} of {len(lines)} results are in {_OUTPUT.value}"
    _say(f"{done} ({len(lines) - len(results.todo)} from earlier runs); {failed} failed")
    return _SOME_FAILED if failed else 0


if __name__ == "__main__":
    run(main)
