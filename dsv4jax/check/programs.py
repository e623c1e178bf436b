"""Compiles the checks' programs as the engine compiles its own, and reads their results device by device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.progress import progress_bar

# XLA runs a program's kernels one by one at first, then records its CUDA graphs, and only after that replays them.
RUNS = 5


def compile_program(
    title: str, function: Callable[..., Any], inputs: Sequence[Any], *, mesh: Mesh, graph_collectives: bool = True
) -> jax.stages.Compiled:
    """Compiles `function` for `inputs`, and shows progress meanwhile.

    Args:
        title: Names the program in the progress display.
        function: What to compile.
        inputs: Its arguments, already on the devices.
        mesh: The devices. On GPUs the program gets the engine's XLA options.
        graph_collectives: Whether its collectives are captured in the CUDA graphs.
    """
    on_gpu = mesh.devices.flat[0].platform == "gpu"
    with progress_bar(f"Compiling {title}", total=1, show=True) as advance:
        program = jax.jit(function).lower(*inputs).compile(compile_options(graph_collectives) if on_gpu else None)
        advance(1)
    return program


def by_device(array: jax.Array) -> dict[int, np.ndarray]:
    """Returns what each of this host's devices holds of `array`, by the device's id."""
    return {shard.device.id: np.asarray(shard.data) for shard in array.addressable_shards}


def name_devices(ids: Sequence[int]) -> str:
    """Returns a phrase such as `device 3` or `devices 3, 5`."""
    return f"{'device' if len(ids) == 1 else 'devices'} {', '.join(map(str, sorted(ids)))}"
