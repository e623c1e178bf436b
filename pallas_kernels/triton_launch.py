"""The one way to call a Triton kernel. Imported only by modules that hold such kernels."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
from jax.experimental import pallas as pl
from jax.interpreters import partial_eval
from jax_triton.triton_lib import triton_kernel_call_p

from pallas_kernels import overlap
from pallas_kernels.backend import Gpu
from pallas_kernels.toolchain import triton_options

_MAX_EARLY_BLOCKS = 2048  # a larger kernel runs for too long to gain from an early start


def _keep_call(*args: Any) -> tuple[list[bool], Any]:
    equation = args[-1]
    return [True] * len(equation.invars), equation


# jax-triton 0.4.1 has this rule for dead code too, but in a form that refuses the argument that JAX 0.12 added.
partial_eval.dce_rules[triton_kernel_call_p] = _keep_call


@dataclasses.dataclass(frozen=True)
class InPlace:
    """An argument that the kernel writes to."""

    array: jax.Array


def scalar(value: int | jax.Array) -> jax.Array:
    """An index that the kernel loads, so that one compilation serves every value."""
    return jnp.asarray(value, jnp.int32).reshape(1)


def launch(
    kernel: Any,
    *args: jax.Array | InPlace | int | float,
    out: Sequence[jax.ShapeDtypeStruct | jax.Array] = (),
    grid: tuple[int, ...],
    gpu: Gpu | None,
    num_warps: int = 4,
    num_stages: int = 3,
    name: Any = None,
    **constants: Any,
) -> tuple[jax.Array, ...]:
    """Runs `kernel(*args, *outputs, **constants)`; returns the outputs, then the new value of each `InPlace`."""
    if gpu is None:
        raise ValueError(f"{kernel.__name__} is a GPU kernel, and the backend names no GPU")
    options = {"grid": grid, "num_warps": num_warps, "num_stages": num_stages, "name": name or kernel.__name__}
    block_scaled = bool(constants.get("BLOCK_SCALED"))
    options["backend_options"] = triton_options(gpu, block_scaled=block_scaled)
    return _call(kernel, args, tuple(out), gpu, options, constants)


def _call(
    kernel: Any, args: Sequence[Any], out: tuple[Any, ...], gpu: Gpu, options: dict[str, Any], constants: dict[str, Any]
) -> tuple[jax.Array, ...]:
    call = functools.partial(
        jax_triton.triton_call,
        kernel=kernel,
        out_type=out,
        compute_capability=gpu.compute_capability,
        **options,
        **constants,
    )
    if overlap.is_enabled() and math.prod(options["grid"]) <= _MAX_EARLY_BLOCKS:
        from pallas_kernels import triton_early

        call = functools.partial(triton_early.call, kernel, out_type=out, gpu=gpu, options=options, constants=constants)
    written = {i: arg.array for i, arg in enumerate(args) if isinstance(arg, InPlace)}
    if not written:
        return tuple(call(*args))

    # `run_state` keeps the writes to itself. With `jax.new_ref` they would be effects, which `jax.checkpoint` never
    # runs again.
    def write(all_refs: tuple[list[Any], dict[int, Any]]) -> None:
        result_refs, refs = all_refs
        for ref, result in zip(result_refs, call(*(refs.get(i, arg) for i, arg in enumerate(args))), strict=True):
            ref[...] = result

    results, written = pl.run_state(write)(([jnp.zeros(like.shape, like.dtype) for like in out], written))
    return (*results, *written.values())
