"""Products of activations with stacks of packed weights: plain, batched and ragged."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.gemm import reference
from pallas_kernels.gemm.tuning import Config
from pallas_kernels.gemm.weights import Format, Weight, check_scales, dequantize, pack, unpack

__all__ = ["Config", "Format", "Weight", "check_scales", "dequantize", "grouped_matmul", "matmul", "pack", "unpack"]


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
    resolve(backend)
    return reference.matmul(x, w, jnp.asarray(layer, jnp.int32), swiglu_limit=swiglu_limit, out_dtype=out_dtype)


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
    resolve(backend)
    return reference.grouped_matmul(
        x, w, jnp.asarray(layer, jnp.int32), group_sizes, swiglu_limit=swiglu_limit, out_dtype=out_dtype
    )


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
