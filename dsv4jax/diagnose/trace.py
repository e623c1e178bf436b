"""Reads what ran on the devices from JAX's profiler, and assigns each kernel to a part of the step."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from dsv4jax.diagnose.profile import PARTS

# The first pattern found gives the part: in a kernel's name, or for XLA's own kernels in the scope that made them.
_PATTERNS = {
    "exchange": r"nccl|all.to.all|all.reduce|all.gather|reduce.scatter",
    "attention": r"^sparse_attention|^merge_attention|/attention/",
    "indexer": r"^indexer_|/indexer/",
    "experts": r"^grouped_|^dispatch_token|^combine_token|/routed_experts/",
    "dense": r"^gemm_|jit\(matmul\)",
}
_CONTROL_FLOW = re.compile(r"while|cond|call")  # a CPU's trace lists these as well as what they run


class Kernel(NamedTuple):
    """One launch of a kernel, or one copy."""

    name: str
    start_us: float
    us: float
    device: int = 0


def trace(work: Callable[[], object]) -> list[Kernel]:
    """Calls `work` under the profiler, and returns the kernels that it ran, in order of their start."""
    on_gpu = jax.default_backend() == "gpu"
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 0 if on_gpu else 2  # a CPU's kernels are host events
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        try:
            with jax.profiler.trace(folder, profiler_options=options):
                work()
        except jax.errors.JaxRuntimeError as error:
            if folder not in str(error):  # then it comes from the work, and not from writing the trace
                raise
            raise OSError(f"the profiler cannot write its trace ({error}); set TMPDIR to a folder with room") from None
        (file,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(file))
        kernels = _gpu_kernels(data) if on_gpu else _cpu_kernels(data)
        return sorted(kernels, key=lambda kernel: kernel.start_us)


def _gpu_kernels(data: jax.profiler.ProfileData) -> Iterator[Kernel]:
    for device, plane in enumerate(data.planes):
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    yield Kernel(event.name, start_us=event.start_ns / 1e3, us=event.duration_ns / 1e3, device=device)


def _cpu_kernels(data: jax.profiler.ProfileData) -> Iterator[Kernel]:
    for device, plane in enumerate(data.planes):
        for line in plane.lines:
            for event in line.events:
                if "hlo_op" in dict(event.stats) and not _CONTROL_FLOW.match(event.name):
                    yield Kernel(event.name, start_us=event.start_ns / 1e3, us=event.duration_ns / 1e3, device=device)


def scopes_of(hlo: str) -> dict[str, str]:
    """Returns the named scope of each instruction in a compiled program's text, by the name that a trace gives it."""
    found = re.findall(r'%([\w.-]+) = .*?op_name="([^"]*)"', hlo)
    return {_traced_name(name): scope for name, scope in found if "custom_call" not in scope}


def _traced_name(instruction: str) -> str:
    return re.sub(r"\W", "_", instruction)


def part_of(name: str, scopes: Mapping[str, str]) -> str:
    """Returns the part of the step to which the kernel called `name` belongs, given the result of `scopes_of`."""
    for text in (name, scopes.get(_traced_name(name), "")):
        for part, pattern in _PATTERNS.items():
            if re.search(pattern, text):
                return part
    return "rest"


def by_part(kernels: Sequence[Kernel], scopes: Mapping[str, str]) -> dict[str, float]:
    """Returns each part's microseconds on the average device.

    Kernels that overlap share their time equally, and gaps count as `idle`, so the parts add up to the trace's length.

    Args:
        kernels: The result of `trace`.
        scopes: The result of `scopes_of`. If it is empty, XLA's own kernels count as `rest`.
    """
    parts = {name: part_of(name, scopes) for name in {kernel.name for kernel in kernels}}
    edges_by_device = collections.defaultdict(list)  # each edge is a time, a change in the running kernels, and a part
    for kernel in kernels:
        edges_by_device[kernel.device].append((kernel.start_us, 1, parts[kernel.name]))
        edges_by_device[kernel.device].append((kernel.start_us + kernel.us, -1, parts[kernel.name]))

    totals = dict.fromkeys(PARTS, 0.0)
    for edges in edges_by_device.values():
        edges.sort()
        running = collections.Counter[str]()
        previous_us = edges[0][0]
        for now_us, change, changed_part in edges:
            sharers = list(running.elements()) or ["idle"]
            for part in sharers:
                totals[part] += (now_us - previous_us) / len(sharers) / len(edges_by_device)
            running[changed_part] += change
            previous_us = now_us
    return totals


def by_name(kernels: Sequence[Kernel], steps: int) -> dict[str, tuple[float, float]]:
    """Returns each kernel's launches and microseconds in one of `steps` steps, the costliest first.

    XLA's own fusions count as one kernel.
    """
    durations = collections.defaultdict(list)
    for kernel in kernels:
        is_fusion = "fusion" in kernel.name or kernel.name.startswith("wrapped_")
        durations["XLA fusions" if is_fusion else kernel.name].append(kernel.us)
    ranked = sorted(durations.items(), key=lambda item: -sum(item[1]))
    return {name: (round(len(times) / steps, 1), round(sum(times) / steps, 1)) for name, times in ranked}
