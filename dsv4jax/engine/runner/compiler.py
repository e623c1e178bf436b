"""Compiles an engine's programs, ahead of time or on first use, and keeps the executables."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from dsv4jax.engine.runner.compile_cache import CompileCache, without_jax_cache
from dsv4jax.engine.runner.lowering import ProgramTracer
from dsv4jax.engine.runner.programs import Program, ProgramKey, program_name
from dsv4jax.progress import progress_bar

logger = logging.getLogger(__name__)


class Compiler:
    """Maps each program's key to its executable.

    Args:
        tracer: Traces the programs for the engine's model and limits.
        programs: The table of programs.
        graph_collectives: As in `compile_options`.
    """

    def __init__(self, tracer: ProgramTracer, programs: Mapping[ProgramKey, Program], *, graph_collectives: bool):
        self._tracer = tracer
        self._programs = programs
        self._graph_collectives = graph_collectives
        self._executables: dict[ProgramKey, jax.stages.Compiled] = {}
        self._jobs: set[object] = set()  # one for each open `working` block, on any thread

    @property
    def busy(self) -> bool:
        """Whether any thread is inside `working`."""
        return bool(self._jobs)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Marks slow work that steps may have to wait for, so that the watchdog does not take it for a hang."""
        job = object()
        self._jobs.add(job)
        try:
            yield
        finally:
            self._jobs.remove(job)

    def executable(self, key: ProgramKey) -> jax.stages.Compiled:
        """Returns a program's executable, which is compiled now if this is its first use."""
        if key not in self._executables:
            logger.info("Compiling %s on its first use; warm_up() would have compiled it ahead", program_name(key))
            start = time.perf_counter()
            with self.working():
                self._executables[key] = self.trace(key).lower().compile(self._options(key))
            logger.info("Compiled %s in %.1f s", program_name(key), time.perf_counter() - start)
        return self._executables[key]

    def trace(self, key: ProgramKey) -> jax.stages.Traced:
        """Traces one program, which is the first step of every compilation."""
        return self._tracer.trace(key, self._programs[key])

    def _options(self, key: ProgramKey) -> dict[str, str | bool] | None:
        return self._tracer.compile_options(self._programs[key], graph_collectives=self._graph_collectives)

    def compile_all(self, keys: Iterable[ProgramKey], progress: bool, cache: CompileCache | None = None) -> None:
        """Loads or compiles the programs that are not yet compiled.

        This thread traces the programs in turn, a second lowers them, and a pool compiles or loads them. Tracing and
        lowering hold the GIL except inside Triton's compiler, so more threads for those two would only contend.
        """
        missing = [key for key in keys if key not in self._executables]

        def compile_and_save(key: ProgramKey, lowered: Future[jax.stages.Lowered]) -> jax.stages.Compiled:
            executable = lowered.result().compile(self._options(key))
            if cache is not None:
                cache.save(program_name(key), executable)
            return executable

        with (
            self.working(),
            contextlib.nullcontext() if cache is None else without_jax_cache(),
            progress_bar("Compiling", len(missing), progress) as advance,
            ThreadPoolExecutor(os.cpu_count()) as pool,
            contextlib.ExitStack() as stack,
        ):
            lowerer = ThreadPoolExecutor(1)
            stack.callback(lowerer.shutdown, cancel_futures=True)  # or an interrupt would wait for its whole queue
            loads = {} if cache is None else {key: pool.submit(cache.load, program_name(key)) for key in missing}
            builds: dict[ProgramKey, Future[jax.stages.Compiled]] = {}
            for key in missing:
                loaded = loads[key].result() if key in loads else None
                if loaded is None:
                    builds[key] = pool.submit(compile_and_save, key, lowerer.submit(self.trace(key).lower))
                    builds[key].add_done_callback(lambda _: advance(1))
                else:
                    self._executables[key] = loaded
                    advance(1)
            for key, build in builds.items():
                self._executables[key] = build.result()
        logger.info("Compiled %d programs, and loaded %d from the cache", len(builds), len(missing) - len(builds))
