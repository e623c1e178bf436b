"""What ran on the GPU, from JAX's profiler."""

import collections
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax


class Kernel(NamedTuple):
    name: str
    start_us: float
    us: float


def trace(work: Callable[[], object]) -> list[Kernel]:
    """The kernels and copies that `work` runs, in order of their start."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        kernels = [
            Kernel(event.name, event.start_ns / 1e3, event.duration_ns / 1e3)
            for plane in data.planes
            if plane.name.startswith("/device:GPU")
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        ]
    return sorted(kernels, key=lambda kernel: kernel.start_us)


def by_name(kernels: list[Kernel], steps: int) -> dict[str, tuple[float, float]]:
    """Launches and microseconds per step, the costliest first. XLA's own fusions count as one kind."""
    totals: dict[str, list[float]] = collections.defaultdict(list)
    for kernel in kernels:
        generated = "fusion" in kernel.name or kernel.name.startswith("wrapped_")
        totals["XLA fusions" if generated else kernel.name].append(kernel.us)
    rows = {name: (round(len(times) / steps, 1), round(sum(times) / steps, 1)) for name, times in totals.items()}
    return dict(sorted(rows.items(), key=lambda row: -row[1][1]))
