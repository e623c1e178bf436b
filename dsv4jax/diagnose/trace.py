"""What ran on the devices, from JAX's profiler, and which part of the step each kernel belongs to."""

import collections
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from dsv4jax.cost import PARTS

# The first pattern found gives the part: in a kernel's name, or for XLA's own kernels in the scope that made them.
_PATTERNS = {
    "exchange": r"nccl|all.to.all|all.reduce|all.gather",
    "attention": r"^sparse_attention|^merge_attention|/attention/",
    "indexer": r"^indexer_|/indexer/",
    "experts": r"^grouped_|^dispatch_token|^combine_token|/routed_experts/",
    "dense": r"^gemm_|jit\(matmul\)",
}
_CONTAINER = re.compile(r"while|cond|call")  # a CPU's trace lists these as well as what they run


class Kernel(NamedTuple):
    name: str
    start_us: float
    us: float
    device: int = 0


def trace(work: Callable[[], object]) -> list[Kernel]:
    """The kernels and copies that `work` runs, in order of their start."""
    options, on_gpu = jax.profiler.ProfileOptions(), jax.default_backend() == "gpu"
    options.python_tracer_level, options.host_tracer_level, options.enable_hlo_proto = 0, 0 if on_gpu else 2, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        kernels = [
            Kernel(event.name, event.start_ns / 1e3, event.duration_ns / 1e3, device)
            for device, plane in enumerate(data.planes)
            for line in plane.lines
            if not on_gpu or (plane.name.startswith("/device:GPU") and line.name.startswith("Stream"))
            for event in line.events
            if on_gpu or ("hlo_op" in dict(event.stats) and not _CONTAINER.match(event.name))
        ]
    return sorted(kernels, key=lambda kernel: kernel.start_us)


def scopes_of(hlo: str) -> dict[str, str]:
    """The scope of each instruction of a compiled program, under the name that a trace gives it."""
    found = re.findall(r'%([\w.-]+) = .*?op_name="([^"]*)"', hlo)
    return {_plain(name): scope for name, scope in found if "custom_call" not in scope}


def _plain(name: str) -> str:
    return re.sub(r"\W", "_", name)


def part_of(name: str, scopes: Mapping[str, str]) -> str:
    texts = name, scopes.get(_plain(name), "")
    return next((part for text in texts for part, pattern in _PATTERNS.items() if re.search(pattern, text)), "rest")


def by_part(kernels: list[Kernel], scopes: Mapping[str, str]) -> dict[str, float]:
    """Microseconds on the average device. Kernels that overlap share their time, so with `idle` the parts add up."""
    totals, devices = dict.fromkeys((*PARTS, "idle"), 0.0), {kernel.device for kernel in kernels}
    parts = {name: part_of(name, scopes) for name in {kernel.name for kernel in kernels}}
    for device in devices:
        own = [kernel for kernel in kernels if kernel.device == device]
        edges = sorted((k.start_us + end * k.us, 1 - 2 * end, parts[k.name]) for k in own for end in (0, 1))
        running, before = collections.Counter[str](), edges[0][0]
        for now, change, part in edges:
            active = +running or collections.Counter(idle=1)
            for name, count in active.items():
                totals[name] += (now - before) * count / active.total() / len(devices)
            running[part] += change
            before = now
    return totals


def by_name(kernels: list[Kernel], steps: int) -> dict[str, tuple[float, float]]:
    """Launches and microseconds per step, the costliest first. XLA's own fusions count as one kind."""
    totals: dict[str, list[float]] = collections.defaultdict(list)
    for kernel in kernels:
        generated = "fusion" in kernel.name or kernel.name.startswith("wrapped_")
        totals["XLA fusions" if generated else kernel.name].append(kernel.us)
    rows = {name: (round(len(times) / steps, 1), round(sum(times) / steps, 1)) for name, times in totals.items()}
    return dict(sorted(rows.items(), key=lambda row: -row[1][1]))
