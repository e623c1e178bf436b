"""Times the host tier on one rank of eight: `python -m bench.transfer`."""

import contextlib
import functools
import json
import logging
import secrets
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

from bench.step_cases import RANKS
from bench.timing import RESULTS, Row, in_rounds, write_results
from dsv4jax import SamplingParams
from dsv4jax.config import FLASH
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.diagnose.workload import Workload
from dsv4jax.engine.cache_mover import CacheMover
from dsv4jax.engine.contract import BLOCKS_PER_LAUNCH, HostBlock, Limits, Move, Span
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.runner.compile_cache import CompileCache
from dsv4jax.engine.runner.compiler import Compiler
from dsv4jax.engine.runner.lowering import ProgramTracer
from dsv4jax.engine.runner.programs import ProgramKey, build_programs, program_name
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import GPU_CHUNK, plan_limits
from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.engine.scheduler.block_pool import EvictionPriority
from dsv4jax.model.model import Model

TOKENS = flags.DEFINE_integer("tokens", 131072, "The length of the prompt that is restored.", lower_bound=1024)
OVERRIDES = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for transfer.json.")
CACHE = flags.DEFINE_string("compilation_cache_dir", None, "Keeps the programs, for a later run.")
COMPILE_ONLY = flags.DEFINE_list(
    "compile_only", [], "Only puts these programs in that folder, which takes no memory for weights: step_256, or all."
)

_DECODES = 10  # a node's 80 requests
_DECODE_CONTEXT = 8192
_SLOTS = 16
_FREE_BYTES = 50 * 10**9  # what an H100 has beside the weights, so that the limits are the same without them
_HOST_CACHE_BYTES = 8 * 10**9
_RESTORES = 3
_STEPS = 10  # in each round of a spill


class SpillingWorkload(Workload):
    """Decodes, and sends `pages_per_step` pages to the host before each step, as the scheduler's evictions would."""

    def __init__(self, runner: DeviceRunner, context: int):
        assert runner.cache_io is not None
        self.pages_per_step = 0
        self._mover = CacheMover(runner.cache_io)
        self._spilled: list[HostBlock] = []  # kept, so that each takes new memory, as in a tier that is filling
        super().__init__(runner, _DECODES, context)

    def next_spans(self) -> list[Span]:
        moves = [Move(0, page, b"", HostBlock("pages")) for page in range(self.pages_per_step)]
        self._mover.read(moves)
        self._spilled += [move.host for move in moves]
        self._mover.advance()
        return super().next_spans()

    def step_seconds(self, pages_per_step: int) -> float:
        self.pages_per_step = pages_per_step
        seconds = self.run(_STEPS)
        self._mover.wait_for_reads()
        return seconds


def measure_spill(runner: DeviceRunner) -> Iterator[Row]:
    """Times the decode step beside one page a step, which is more than prefill can evict, and beside a whole launch."""
    workload = SpillingWorkload(runner, min(_DECODE_CONTEXT, TOKENS.value // 2))
    burst = min(BLOCKS_PER_LAUNCH["pages"], runner.limits.pages)
    rounds = in_rounds({pages: functools.partial(workload.step_seconds, pages) for pages in (0, 1, burst)})
    us = {pages: _microseconds(statistics.median(seconds)) for pages, seconds in rounds.items()}
    for case, pages in (("spill", 1), (f"spill/pages={burst}", burst)):
        yield {"case": case, "us": us[pages], "peer": "no spill", "peer_us": us[0], "pages_per_step": pages}


def measure_restore(runner: DeviceRunner) -> Iterator[Row]:
    """Times a prompt's first token: computed, cached on the rank (the floor), and from the host tier."""
    prompt = np.random.default_rng(0).integers(runner.limits.vocab_size, size=TOKENS.value).tolist()
    pages = (len(prompt) - 1) // PAGE_TOKENS
    engine = EngineCore(runner, tokenizer=None, eos_token_id=1, host_cache_bytes=_HOST_CACHE_BYTES)

    def first_token(*, cached: int, restored: int) -> float:
        before = engine.stats().restored_pages_total
        start = time.perf_counter()
        (result,) = engine.generate([prompt], SamplingParams(max_tokens=1))
        seconds = time.perf_counter() - start
        found = (result.cached_tokens // PAGE_TOKENS, engine.stats().restored_pages_total - before)
        if found != (cached, restored):
            raise RuntimeError(f"the pages cached and restored are {found}, and should be {(cached, restored)}")
        return seconds

    def restore(full: bool) -> float:
        _evict_all(engine, refill=full)
        return first_token(cached=pages, restored=pages)

    with contextlib.closing(engine):
        computed = first_token(cached=0, restored=0)
        on_rank = statistics.median(first_token(cached=pages, restored=0) for _ in range(3))
        for suffix, full in (("", True), ("/empty", False)):
            runs = [restore(full) for _ in range(_RESTORES)]
            yield {
                "case": f"restore/T={len(prompt)}{suffix}",
                "us": _microseconds(statistics.median(runs)),
                "floor_us": _microseconds(on_rank),
                "peer": "recomputing",
                "peer_us": _microseconds(computed),
                "runs_us": list(map(_microseconds, runs)),
                "page_bytes": 4 * engine._block_words["pages"],
            }


def _evict_all(engine: EngineCore, *, refill: bool) -> None:
    """Spills all that an idle engine's rank has cached. With `refill`, pages under other keys take its place."""
    (rank,) = engine._scheduler._ranks
    for name, pool in rank.kv_cache.pools.items():
        for block in [pool.allocate() for _ in range(pool.num_available)]:
            if refill and name == "pages":
                pool.insert(block, secrets.token_bytes(32), EvictionPriority.USEFUL)
            pool.release(block)
    engine.generate([[2]], SamplingParams(max_tokens=1))  # its step launches the reads
    assert engine._stepper._mover is not None
    engine._stepper._mover.wait_for_reads()


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 1)


def _limits(model: Model) -> Limits:
    room = TOKENS.value + 2 * PAGE_TOKENS
    return plan_limits(
        model.setup,
        max_batch_size=_SLOTS,
        max_context=room,
        chunk_size=GPU_CHUNK if model.setup.on_gpu else PAGE_TOKENS,
        cache_tokens=room,
        free_bytes=_FREE_BYTES,
        token_buckets=[_SLOTS, PAGE_TOKENS],
        moves_cache=True,
    )


def _programs(limits: Limits) -> list[ProgramKey]:
    moves = [f"{verb}_{pool}" for verb in ("read", "write") for pool in BLOCKS_PER_LAUNCH]
    return [*(("step", size) for size in reversed(limits.token_buckets)), *moves, "set_tables"]


def main(_: list[str]) -> None:
    logging.getLogger("jax").setLevel(logging.WARNING)
    if COMPILE_ONLY.value and not CACHE.value:
        raise app.UsageError("--compile_only needs --compilation_cache_dir")
    model = one_rank(FLASH.override(json.loads(OVERRIDES.value)), RANKS, abstract=bool(COMPILE_ONLY.value))
    limits = _limits(model)
    keys = _programs(limits)
    description = repr((model.setup, limits, compile_options(True, one_graph=True)))
    cache = CompileCache(Path(CACHE.value), model.setup.mesh, description) if CACHE.value else None
    if COMPILE_ONLY.value:
        by_name = {program_name(key): key for key in keys}
        names = list(by_name) if COMPILE_ONLY.value == ["all"] else COMPILE_ONLY.value
        if not by_name.keys() >= set(names):
            raise app.UsageError(f"--compile_only takes all, or some of {','.join(by_name)}")
        compiler = Compiler(ProgramTracer(model, limits), build_programs(model, limits), graph_collectives=True)
        compiler.compile_all([by_name[name] for name in names], progress=True, cache=cache)
        return

    print("One rank of eight, with random weights. The exchange between GPUs is left out.")
    runner = DeviceRunner(model, limits)
    executor = runner.executor
    executor.compiler.compile_all(keys, progress=True, cache=cache)
    for key in keys * runner.warm_up_runs:
        jax.block_until_ready(executor.run(key, executor.programs[key].padding))
    for measure in (measure_restore, measure_spill):  # the second decodes over the pages that the first computes
        for row in measure(runner):
            print(row, flush=True)
            write_results("transfer", [row], folder=Path(FOLDER.value), merge=True)


if __name__ == "__main__":
    app.run(main)
