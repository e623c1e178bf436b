"""Products of activations with stacks of packed weights: plain, batched and ragged."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.gemm import planner, reference
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.weights import BLOCK, Format, Weight, check_scales, dequantize, pack, unpack
from pallas_kernels.tuning import look_up

__all__ = [
    "Config",
    "Format",
    "Weight",
    "check_scales",
    "dequantize",
    "grouped_matmul",
    "matmul",
    "pack",
    "unpack",
]


def matmul(
    x: Float[Array, "T *G K"],
    w: Weight,
    layer: int | Int[Array, ""],
    *,
    swiglu_limit: float | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | Backend = "auto",
    config: Config | None = None,
) -> Float[Array, "T *G N"]:
    """`x @ w[layer].T` for w of shape [L, N, K]; for w of shape [L, G, N, K], one such product per G.

    With `swiglu_limit`, the first half of w's rows is the gate, and the result is the clamped SwiGLU, N/2 wide.
    Sums are float32; `out_dtype` is x's (the default) or float32.
    """
    if x.ndim not in (2, 3) or len(w.shape) != x.ndim + 1 or w.shape[1:-2] != x.shape[1:-1]:
        raise ValueError(f"matmul takes x[T, K], w[L, N, K] or x[T, G, K], w[L, G, N, K], not {x.shape}, {w.shape}")
    out_dtype = _check(x, w, layer, swiglu_limit, out_dtype)
    return _product(x, w, layer, None, swiglu_limit, out_dtype, 1.0, resolve(backend), config)


def grouped_matmul(
    x: Float[Array, "R K"],
    w: Weight,
    layer: int | Int[Array, ""],
    group_sizes: Int[Array, " G"],
    *,
    swiglu_limit: float | None = None,
    out_dtype: DTypeLike | None = None,
    fill: float = 1.0,
    backend: str | Backend = "auto",
    config: Config | None = None,
) -> Float[Array, "R N"]:
    """Multiplies the next `group_sizes[g]` rows of x by `w[layer, g].T`, for each g in turn.

    An empty group's matrix is not read. Rows past the last group may hold anything, and so may their results.
    `fill` is the share of rows expected to be in a group; it only steers the tiling.
    """
    if x.ndim != 2 or len(w.shape) != 4 or group_sizes.shape != w.shape[1:2]:
        raise ValueError(
            f"grouped_matmul takes x[R, K], w[L, G, N, K] and G sizes, not {x.shape}, {w.shape}, {group_sizes.shape}"
        )
    out_dtype = _check(x, w, layer, swiglu_limit, out_dtype)
    if not 0 < fill <= 1:
        raise ValueError(f"fill must be above 0 and at most 1, not {fill}")
    return _product(x, w, layer, group_sizes.astype(jnp.int32), swiglu_limit, out_dtype, fill, resolve(backend), config)


def _product(
    x: Array,
    w: Weight,
    layer: int | Array,
    group_sizes: Array | None,
    swiglu_limit: float | None,
    out_dtype: jnp.dtype,
    fill: float,
    backend: Backend,
    config: Config | None,
) -> Array:
    layer = jnp.asarray(layer, jnp.int32)
    n, k = w.shape[-2:]
    groups = w.shape[1] if len(w.shape) == 4 else 1
    is_ragged, is_gated, itemsize = group_sizes is not None, swiglu_limit is not None, x.dtype.itemsize
    if w.format == "dense":
        itemsize = max(itemsize, w.values.dtype.itemsize)
    problem = Problem(w.format, x.shape[0], groups, n, k, is_ragged, is_gated, fill, itemsize)
    name = backend.pick(f"{w.format} matmul {n}x{k}", **_obstacles(problem, x.dtype, w.values.dtype))
    if name == "xla":
        if group_sizes is None:
            return reference.matmul(x, w, layer, swiglu_limit=swiglu_limit, out_dtype=out_dtype)
        return reference.grouped_matmul(x, w, layer, group_sizes, swiglu_limit=swiglu_limit, out_dtype=out_dtype)
    if backend.gpu is None:
        raise ValueError(f"the {backend.name} backend names no GPU")
    if name == "pallas":
        from pallas_kernels.gemm.hopper import product
    else:
        from pallas_kernels.gemm.triton import product
    config = config or look_up(backend, "gemm", name, problem, Config) or planner.plan(name, problem, backend.gpu)
    if reason := planner.obstacle(name, problem, config, backend.gpu):
        raise ValueError(f"the {name} kernel cannot run {problem} with {config}: {reason}")
    options = {"problem": problem, "config": config, "swiglu_limit": swiglu_limit, "out_dtype": out_dtype}
    return product(x, w, layer, group_sizes, gpu=backend.gpu, **options).reshape(*x.shape[:-1], problem.width)


def _obstacles(problem: Problem, x_dtype: jnp.dtype, w_dtype: jnp.dtype) -> dict[str, str | None]:
    if problem.format != "dense":
        obstacle = None if x_dtype == jnp.bfloat16 else f"packed weights need bfloat16 activations, not {x_dtype}"
        return {"pallas": obstacle, "triton": obstacle}
    # Dense products of any other shape or type have a Triton kernel only.
    if x_dtype == w_dtype == jnp.bfloat16 and problem.n % BLOCK == problem.k % BLOCK == 0:
        return {"pallas": None, "triton": None}
    return {"triton": None}


def _check(
    x: Array, w: Weight, layer: int | Array, swiglu_limit: float | None, out_dtype: DTypeLike | None
) -> jnp.dtype:
    """Checks what both products share, and returns the result's dtype."""
    layers, *_, n, k = w.shape
    if x.shape[-1] != k or x.shape[0] < 1:
        raise ValueError(f"x must have at least one row of {k} values, but has shape {x.shape}")
    if isinstance(layer, int) and not 0 <= layer < layers:
        raise ValueError(f"layer {layer} is outside a stack of {layers}")
    if swiglu_limit is not None and n % 2:
        raise ValueError(f"SwiGLU needs an even number of weight rows, not {n}")
    dtype = jnp.dtype(x.dtype if out_dtype is None else out_dtype)
    if dtype not in (x.dtype, jnp.float32):
        raise ValueError(f"out_dtype must be {x.dtype} or float32, not {dtype}")
    return dtype
