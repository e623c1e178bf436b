"""Times the steps that `bench.node` replays with. One rank of eight runs each as the node's busiest rank would."""

import dataclasses
import gc
import itertools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from bench.step_cases import RANKS
from bench.timing import Row
from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.cost import Load
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.measure import split_step
from dsv4jax.diagnose.workload import Workload, fill_cache
from dsv4jax.engine.buckets import Bucket, plain_buckets
from dsv4jax.engine.contract import Copy, Holder, Limits, Span, Transfers
from dsv4jax.engine.runner.compile_cache import CompileCache
from dsv4jax.engine.runner.compiler import Compiler
from dsv4jax.engine.runner.lowering import ProgramTracer
from dsv4jax.engine.runner.programs import ProgramKey, build_programs, step_key
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.model.model import Model

_DECODES_BESIDE_PREFILL = 8  # as with 64 requests on the node
_TIMED_SECONDS = 0.3
_TRACED_STEPS = 2


class _OneRanksLimits(Limits):
    """The limits of a rank that runs alone. Its steps still have a lane for each slice of the whole node."""

    @property
    def max_slices(self) -> int:
        return super().max_slices + RANKS - 1


@dataclasses.dataclass(frozen=True)
class Job:
    """The steps to time with one engine."""

    limits: Limits
    loads: Sequence[Load]

    @property
    def programs(self) -> list[ProgramKey]:
        """The programs that these steps launch."""
        copies = ["copy_window_blocks"] if self.limits.context_parallel_buckets else []
        return [*map(_key, self.loads), *copies, "set_tables"]


def plan_jobs(split: Limits, whole: Limits, *, context: int) -> list[Job]:
    """Returns a step for each bucket of a node with context-parallel prefill, and for those of one without it."""
    shared = [Bucket(tokens) for tokens in plain_buckets(split, on_gpu=True)]
    only_split = [Bucket(tokens, context_parallel=True) for tokens in split.context_parallel_buckets]
    only_whole = [Bucket(tokens) for tokens in plain_buckets(whole, on_gpu=True) if Bucket(tokens) not in shared]
    return [
        Job(
            _OneRanksLimits(**dataclasses.asdict(dataclasses.replace(limits, dp_size=1))),
            [_load(bucket, slots=limits.slots, context=context) for bucket in buckets],
        )
        for limits, buckets in ((split, only_split + shared), (whole, only_whole))
    ]


def compile_ahead(make_model: Callable[[], Model], jobs: Sequence[Job], *, folder: Path, processes: int) -> None:
    """Compiles the jobs' programs into `folder`, from shapes alone. Tracing holds the GIL, hence the processes."""
    programs = [(job.limits, key) for job in jobs for key in job.programs]
    shares = [programs[first::processes] for first in range(min(processes, len(programs)))]
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, itertools.repeat(make_model), shares, itertools.repeat(folder)))


def measure(model: Model, jobs: Sequence[Job], *, folder: Path | None) -> Iterator[Row]:
    """Times the jobs' steps, and yields a row of the results for each. `folder` keeps the compiled programs."""
    for job in jobs:
        runner = DeviceRunner(model, job.limits)
        cache = _cache(model, job.limits, folder) if folder else None
        runner.executor.compiler.compile_all(job.programs, progress=True, cache=cache)
        fill_cache(runner)
        for load in job.loads:
            yield _measure_load(runner, load)
        del runner
        gc.collect()  # frees its KV cache


def _load(bucket: Bucket, *, slots: int, context: int) -> Load:
    """Returns a step that fills the bucket: with decodes if it can, or else with a few and the end of a prompt."""
    size = bucket.tokens
    full = Load(size, sample_rows=min(size, slots), mean_tokens=size, decodes=size, decode_context=context)
    if size <= slots and not bucket.context_parallel:
        return full
    decodes = min(_DECODES_BESIDE_PREFILL, slots - 1)
    unit = WINDOW_BLOCK_TOKENS if bucket.context_parallel else 1
    tokens = (size - decodes) // unit * unit
    return full._replace(
        mean_tokens=decodes + tokens,
        decodes=decodes,
        prefill_tokens=tokens,
        prefill_context=max(context - tokens, 0) // unit * unit,
        context_parallel=bucket.context_parallel,
    )


def _key(load: Load) -> ProgramKey:
    return step_key(Bucket(load.bucket, load.context_parallel))


def _cache(model: Model, limits: Limits, folder: Path) -> CompileCache:
    return CompileCache(folder, model.setup.mesh, repr((model.setup, limits, compile_options(True, one_graph=True))))


def _compile(make_model: Callable[[], Model], programs: Sequence[tuple[Limits, ProgramKey]], folder: Path) -> None:
    model = jax.eval_shape(make_model)
    for limits, group in itertools.groupby(programs, lambda program: program[0]):
        compiler = Compiler(ProgramTracer(model, limits), build_programs(model, limits), graph_collectives=True)
        compiler.compile_all([key for _, key in group], progress=False, cache=_cache(model, limits, folder))


class _OwnersWorkload(Workload):
    """A workload whose prefill is the last slice of a chunk. The rank copies to itself what the others would send."""

    def next_spans(self) -> list[Span]:
        spans = super().next_spans()
        last = spans[-1]
        owner = Holder(last.dp_rank, last.slot, last.pages, last.window_blocks)
        first = max(last.start - (RANKS - 1) * last.length, 0)

        def block_before(end: int) -> Copy:
            return Copy(end - WINDOW_BLOCK_TOKENS, end, source=owner, targets=[owner])

        page_ends = range((first // PAGE_TOKENS + 1) * PAGE_TOKENS, last.start + 1, PAGE_TOKENS)
        last.transfers = Transfers(
            pages_during=[Copy(first, last.start + last.length, source=owner, targets=[owner])],
            window_during=[block_before(last.start)] if last.start else [],
            window_after=[block_before(end) for end in page_ends],
        )
        return spans


def _measure_load(runner: DeviceRunner, load: Load) -> Row:
    if load.prefill_tokens:
        kind = _OwnersWorkload if load.context_parallel else Workload
        decodes = (load.decodes, load.decode_context)
        workload = kind(runner, 1, load.prefill_context, tokens=load.prefill_tokens, decodes_beside=decodes)
    else:
        workload = Workload(runner, load.decodes, load.decode_context)
    workload.run(runner.warm_up_runs)
    step_us = 1e6 * workload.run(max(3, round(_TIMED_SECONDS / workload.run(1))))
    kernels = trace.trace(lambda: workload.run(_TRACED_STEPS))
    traced_us = trace.by_part(kernels, trace.scopes_of(runner.executor.text(_key(load))))
    parts_us = split_step(step_us, {part: us / _TRACED_STEPS for part, us in traced_us.items()})
    return {
        "case": f"step/bucket={load.bucket}{'/context_parallel' if load.context_parallel else ''}",
        "us": round(step_us, 1),
        "load": load._asdict(),
        "parts_us": {part: round(us, 1) for part, us in parts_us.items()},
        "profile": dict(list(trace.by_name(kernels, _TRACED_STEPS).items())[:16]),
    }
