"""Times `dsv4jax.load` from the page cache, with its programs still to compile and then compiled.

    python -m bench.loading --model FOLDER            # writes bench/results/loading.json
    python -m bench.loading --model FOLDER --probe    # also times reading, transfer and packing apart

A load counts the bytes of its files. The model must fit on the mesh, and its files in the page cache.
"""

import dataclasses
import gc
import itertools
import json
import resource
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags
from jax.sharding import make_single_device_sharding

import dsv4jax
from bench.timing import RESULTS, Row, write_results
from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import WeightSpec, weight_specs
from dsv4jax.checkpoint.load import open_checkpoint
from dsv4jax.checkpoint.packing import Packing, allocate, compile_fill
from dsv4jax.checkpoint.source import FileWeights
from dsv4jax.checkpoint.stream import Staging, StreamOptions, plan_chunks, send
from dsv4jax.model.context import ModelContext

_MODEL = flags.DEFINE_string("model", None, "A checkpoint folder.", required=True)
_MESH = flags.DEFINE_string("mesh", "1", "A device count, or expert x tensor.")
_PROBE = flags.DEFINE_bool("probe", False, "Afterwards, time each stage apart, and the pipeline at other sizes.")
_SECONDS = flags.DEFINE_float("seconds", 0.7, "How long the probe runs each stage.", lower_bound=0)
_OUTPUT = flags.DEFINE_string("output", str(RESULTS), "The folder for loading.json.")

_MIB = 2**20


def _row(case: str, seconds: float, size: int, **details: Any) -> Row:
    return {"case": case, "us": seconds * 1e6, "bytes": size, "gb_per_s": size / seconds / 1e9, **details}


def _peak_rss_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _fill_page_cache(folder: Path) -> int:
    """Reads every file of the checkpoint once, and returns their size."""

    def read(file: Path) -> int:
        buffer = bytearray(8 * _MIB)
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass
        return file.stat().st_size

    files = [*folder.glob("*.safetensors"), *(file for file in folder.glob("orbax/**/*") if file.is_file())]
    with ThreadPoolExecutor(16) as pool:
        return sum(pool.map(read, files))


def _whole_loads(folder: Path) -> Iterator[Row]:
    start = time.perf_counter()
    size = _fill_page_cache(folder)
    yield _row("fill_page_cache", time.perf_counter() - start, size)
    for case in ("load/cold", "load/warm"):
        start = time.perf_counter()
        model = jax.block_until_ready(dsv4jax.load(folder, mesh=_MESH.value))
        seconds = time.perf_counter() - start
        memory = jax.local_devices()[0].memory_stats()
        scratch_gb = (memory["peak_bytes_in_use"] - memory["bytes_in_use"]) / 1e9 if memory else None
        yield _row(case, seconds, size, peak_rss_gb=_peak_rss_gb(), device_scratch_gb=scratch_gb)
        del model
        gc.collect()


def _on_threads(case: str, threads: int, size: int, make_task: Callable[[], Callable[[], object]]) -> Row:
    """Times a task that moves `size` bytes, repeated on every thread. Its first run on each is not timed."""
    ready = threading.Barrier(threads)

    def repeat(_: int) -> tuple[float, float, int]:
        try:
            task = make_task()
            task()
        finally:
            ready.wait()
        start = time.perf_counter()
        runs = 0
        while runs == 0 or time.perf_counter() - start < _SECONDS.value:
            task()
            runs += 1
        return start, time.perf_counter(), runs

    with ThreadPoolExecutor(threads) as pool:
        starts, ends, runs = zip(*pool.map(repeat, range(threads)), strict=True)
    return _row(f"{case}/threads={threads}", max(ends) - min(starts), sum(runs) * size)


def _packing(setup: ModelContext, source: FileWeights, spec: WeightSpec) -> Packing:
    return Packing.of(spec, source.format(spec), mesh=setup.mesh, dtype=setup.dtype, slots=spec.experts)


def _probe_reading(setup: ModelContext, source: FileWeights, experts: WeightSpec) -> Iterator[Row]:
    chunks = plan_chunks([(experts, _packing(setup, source, experts))], StreamOptions().piece_bytes)
    packing = chunks[0].packing
    staging = Staging([packing])
    turns = itertools.count()

    def read(out: list[np.ndarray]) -> None:
        chunk = chunks[next(turns) % len(chunks)]
        source.read_into(experts, chunk.layer, chunk.pieces[0].indices, out)

    def into_reused_memory() -> None:
        read(staging.arrays(packing))

    def into_fresh_memory() -> None:
        read([np.empty(array.shape, array.dtype) for array in packing.piece_arrays])

    for threads in (1, 4, 16):
        yield _on_threads("read/reused", threads, size=packing.piece_bytes, make_task=lambda: into_reused_memory)
    yield _on_threads("read/fresh", 16, size=packing.piece_bytes, make_task=lambda: into_fresh_memory)


def _probe_transfer(device: jax.Device) -> Iterator[Row]:
    """Times the loader's way, `pageable`, and two through pinned memory. `pinned` is the link's own rate."""
    on_device = make_single_device_sharding(device, memory_kind="device")
    on_host = make_single_device_sharding(device, memory_kind="pinned_host")

    def pageable(array: np.ndarray) -> Callable[[], object]:
        return lambda: send([array], device)

    def via_pinned(array: np.ndarray) -> Callable[[], object]:
        return lambda: jax.device_put(jax.device_put(array, on_host), on_device).block_until_ready()

    def pinned(array: np.ndarray) -> Callable[[], object]:
        staged = jax.device_put(array, on_host)
        return lambda: jax.device_put(staged, on_device).block_until_ready()

    def measure(strategy: Callable[[np.ndarray], Callable[[], object]], mebibytes: int, threads: int) -> Row:
        size = mebibytes * _MIB
        case = f"transfer/{strategy.__name__}/MiB={mebibytes}"
        return _on_threads(case, threads, size=size, make_task=lambda: strategy(np.ones(size, np.uint8)))

    for mebibytes, threads in ((34, 1), (34, 4), (34, 16), (8, 16), (136, 4)):
        yield measure(pageable, mebibytes, threads)
    for strategy, threads in ((via_pinned, 1), (via_pinned, 16), (pinned, 4)):
        yield measure(strategy, 34, threads)


def _probe_packing(setup: ModelContext, source: FileWeights, spec: WeightSpec) -> Row:
    """Packs one chunk again and again. A stack of another height has a program of its own, so it compiles afresh."""
    spec = dataclasses.replace(spec, layers=[spec.layers[0]] * (2 if len(spec.layers) != 2 else 3))
    packing = plan_chunks([(spec, _packing(setup, source, spec))], StreamOptions().piece_bytes)[0].packing
    start = time.perf_counter()
    program = compile_fill(packing)
    compile_seconds = time.perf_counter() - start
    chunk = tuple(jax.device_put(np.ones(array.shape, array.dtype), array.sharding) for array in packing.chunk_arrays)
    position = np.zeros(2, np.int32)
    weight = jax.block_until_ready(program(allocate((packing,))[0], chunk, position))
    launches = 20
    start = time.perf_counter()
    for _ in range(launches):
        weight = program(weight, chunk, position)
    jax.block_until_ready(weight)
    seconds = time.perf_counter() - start
    return _row(f"pack/{spec.path}", seconds, launches * packing.piece_bytes, compile_s=compile_seconds)


def _probe_pipeline(setup: ModelContext, source: FileWeights, experts: WeightSpec) -> Iterator[Row]:
    """Loads a few layers of the experts, with the programs compiled."""
    spec = dataclasses.replace(experts, layers=experts.layers[:3])
    for threads, mebibytes in ((16, 40), (4, 40), (8, 40), (32, 20), (8, 160)):
        options = StreamOptions(
            threads=threads, piece_bytes=mebibytes * _MIB, ahead_bytes=2 * threads * mebibytes * _MIB
        )
        packing = plan_chunks([(spec, _packing(setup, source, spec))], options.piece_bytes)[0].packing
        compile_fill(packing)
        jax.block_until_ready(allocate((packing,)))
        read_before = source.bytes_read
        start = time.perf_counter()
        assemble([spec], source, mesh=setup.mesh, dtype=setup.dtype, options=options)
        seconds = time.perf_counter() - start
        yield _row(f"pipeline/MiB={mebibytes}/threads={threads}", seconds, source.bytes_read - read_before)


def _probe(folder: Path) -> Iterator[Row]:
    start = time.perf_counter()
    setup, source, _ = open_checkpoint(folder, mesh=_MESH.value, dtype="bfloat16", quantize_cache=True, backend="auto")
    yield {"case": "open", "us": (time.perf_counter() - start) * 1e6}
    assert isinstance(source, FileWeights)
    specs = {spec.path: spec for spec in weight_specs(setup.config)}
    yield from _probe_reading(setup, source, specs["ffn.w13"])
    for path in ("ffn.w13", "ffn.w2", "attn.wq_b"):
        yield _probe_packing(setup, source, specs[path])
    yield from _probe_pipeline(setup, source, specs["ffn.w13"])
    yield from _probe_transfer(setup.mesh.local_devices[0])


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)  # so that the first load is cold
    jax.block_until_ready(jax.device_put(np.zeros(1)))  # starts the backend, which is no part of loading
    folder = Path(_MODEL.value)
    rows = []
    for row in itertools.chain(_whole_loads(folder), _probe(folder) if _PROBE.value else ()):
        print(
            json.dumps({key: round(value, 2) if type(value) is float else value for key, value in row.items()}),
            flush=True,
        )
        rows.append(row)
        write_results("loading", rows, folder=Path(_OUTPUT.value))  # a stage that fails loses no earlier row


if __name__ == "__main__":
    app.run(main)
