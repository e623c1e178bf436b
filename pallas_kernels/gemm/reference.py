"""The GEMMs in plain JAX: the kernels' oracle, the CPU path and the differentiable path."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.gemm.weights import Weight, dequantize

_MIN_TILE_ROWS = 16
_MAX_TILE_ROWS = 512


def swiglu(gate: Array, up: Array, limit: float) -> Array:
    """Applies DeepSeek's clamped SwiGLU. The gate has no lower clamp."""
    return jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)


def _gemm(x: Array, w: Weight, *, swiglu_limit: float | None, out_dtype: DTypeLike) -> Array:
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    y = jnp.einsum(
        "t...k,...nk->t...n", x, dequantize(w, x.dtype), precision=precision, preferred_element_type=jnp.float32
    )
    if swiglu_limit is not None:
        gate, up = jnp.split(y, 2, axis=-1)
        y = swiglu(gate, up, swiglu_limit)
    return y.astype(out_dtype)


@functools.partial(jax.jit, static_argnames=("swiglu_limit", "out_dtype"))
def matmul(
    x: Float[Array, "T *G K"], w: Weight, layer: Int[Array, ""], *, swiglu_limit: float | None, out_dtype: DTypeLike
) -> Float[Array, "T *G N"]:
    """Computes `gemm.matmul`. The diagnosis finds its kernels in a trace by this function's name."""
    return _gemm(x, jax.tree.map(lambda leaf: leaf[layer], w), swiglu_limit=swiglu_limit, out_dtype=out_dtype)


@functools.partial(jax.jit, static_argnames=("swiglu_limit", "out_dtype"))
def grouped_matmul(
    x: Float[Array, "R K"],
    w: Weight,
    layer: Int[Array, ""],
    group_sizes: Int[Array, " G"],
    *,
    swiglu_limit: float | None,
    out_dtype: DTypeLike,
) -> Float[Array, "R N"]:
    """Computes `gemm.grouped_matmul`.

    It visits each tile of rows of each group in turn, so it dequantises one matrix at a time and skips empty groups.
    """
    rows = len(x)
    _, groups, n, _ = w.shape
    # A tile is multiplied whole, so it is sized to hold a group of twice the mean size.
    tile = min(rows, _MAX_TILE_ROWS, max(2 * rows // groups, _MIN_TILE_ROWS))
    ends = jnp.cumsum(group_sizes)
    tiles = -(-group_sizes // tile)  # rounded up
    tile_ends = jnp.cumsum(tiles)

    def visit(out: Array, index: Array) -> Array:
        group = jnp.sum(index >= tile_ends)
        first = ends[group] - group_sizes[group] + (index - tile_ends[group] + tiles[group]) * tile
        start = jnp.minimum(first, rows - tile)
        row = start + jnp.arange(tile)[:, None]
        in_group = (row >= first) & (row < ends[group])
        inputs = jnp.where(in_group, lax.dynamic_slice_in_dim(x, start, tile), 0)
        matrix = jax.tree.map(lambda leaf: leaf[layer, group], w)
        y = _gemm(inputs, matrix, swiglu_limit=swiglu_limit, out_dtype=out_dtype)
        y = jnp.where(in_group, y, lax.dynamic_slice_in_dim(out, start, tile))
        return lax.dynamic_update_slice_in_dim(out, y, start, 0)

    def step(out: Array, index: Array) -> tuple[Array, None]:
        return lax.cond(index < tile_ends[-1], visit, lambda out, _: out, out, index), None

    out = jnp.zeros((rows, n if swiglu_limit is None else n // 2), out_dtype)
    max_tiles = min(rows, groups + (rows - 1) // tile)
    return lax.scan(step, out, jnp.arange(max_tiles))[0]
