"""Compiles the checks' programs as the engine compiles its own, makes their values and reads their results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, UInt16

from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.progress import progress_bar

# XLA runs a program's kernels one by one at first, then records its CUDA graphs, and only after that replays them.
RUNS = 5
_ODD_MULTIPLIER = np.uint32(0x9E3779B1)


def compile_program(
    title: str,
    function: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    mesh: Mesh,
    graph_collectives: bool = True,
    one_graph: bool = False,
) -> jax.stages.Compiled:
    """Compiles `function` for `inputs`, and shows progress meanwhile.

    Args:
        title: Names the program in the progress display.
        function: What to compile.
        inputs: Its arguments, already on the devices.
        mesh: The devices. On GPUs the program gets the engine's XLA options.
        graph_collectives: Whether its collectives are captured in the CUDA graphs.
        one_graph: Whether its loops are unrolled into one graph, as those of a step with dependent launch are.
    """
    on_gpu = mesh.devices.flat[0].platform == "gpu"
    options = compile_options(graph_collectives, one_graph=one_graph) if on_gpu else None
    with progress_bar(f"Compiling {title}", total=1, show=True) as advance:
        program = jax.jit(function).lower(*inputs).compile(options)
        advance(1)
    return program


def by_device(array: jax.Array) -> dict[int, np.ndarray]:
    """Returns what each of this host's devices holds of `array`, by the device's id."""
    return {shard.device.id: np.asarray(shard.data) for shard in array.addressable_shards}


def name_devices(ids: Sequence[int]) -> str:
    """Returns a phrase such as `device 3` or `devices 3, 5`."""
    return f"{'device' if len(ids) == 1 else 'devices'} {', '.join(map(str, sorted(ids)))}"


def scrambled(seed: Array, shape: tuple[int, int]) -> UInt16[Array, "rows columns"]:
    """Returns values that differ by seed and by position. This hash compiles far more quickly than `jax.random`."""
    positions = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    mixed = (positions + seed.astype(jnp.uint32) * _ODD_MULTIPLIER) * _ODD_MULTIPLIER
    return ((mixed ^ (mixed >> 15)) * _ODD_MULTIPLIER >> 16).astype(jnp.uint16)
