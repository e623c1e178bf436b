"""Sparse attention in plain JAX: the kernels' oracle, the CPU path and the differentiable path.

Like the kernels it runs an online softmax over tiles of keys, so that its memory does not grow with the context.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.keys import Keys
from pallas_kernels.rotary import Rotation, rms, rotate

_GATHERED_VALUES = 2**25  # bounds the memory of one tile of keys, over all tokens

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


class _Softmax(NamedTuple):
    """The state of an online softmax. The sum and the accumulator are relative to `exp(row_max)`."""

    row_max: Float32[Array, "tokens heads"]
    row_sum: Float32[Array, "tokens heads"]
    acc: Float32[Array, "tokens heads width"]


def _add_tile(state: _Softmax, q: Array, keys: Keys, *, rows: Array) -> _Softmax:
    values = keys.pool.read(keys.layer, rows, q.dtype)
    is_key = rows[:, None] >= 0
    logits = jnp.where(is_key, _einsum("thd,tkd->thk", q, values) * q.shape[-1] ** -0.5, -jnp.inf)
    row_max = lax.stop_gradient(jnp.maximum(state.row_max, logits.max(-1)))
    rescale = jnp.exp(state.row_max - row_max)
    probs = jnp.exp(logits - row_max[..., None])
    acc = state.acc * rescale[..., None] + _einsum("thk,tkd->thd", probs.astype(q.dtype), values)
    return _Softmax(row_max, state.row_sum * rescale + probs.sum(-1), acc)


def _add_keys(state: _Softmax, q: Array, keys: Keys) -> _Softmax:
    tokens, max_keys = keys.indices.shape
    if not max_keys:
        return state
    tile = min(256, max(16, _GATHERED_VALUES // max(1, tokens * q.shape[-1])))
    if max_keys <= tile:
        return _add_tile(state, q, keys, rows=keys.indices)
    indices = jnp.pad(keys.indices, ((0, 0), (0, -max_keys % tile)), constant_values=-1)
    longest = keys.counts.max()

    # A scan with a condition skips the empty tiles as a while loop would, and can be differentiated.
    def step(state: _Softmax, start: Array) -> tuple[_Softmax, None]:
        rows = lax.dynamic_slice_in_dim(indices, start, tile, axis=1)
        return lax.cond(start < longest, lambda: _add_tile(state, q, keys, rows=rows), lambda: state), None

    return lax.scan(step, state, jnp.arange(0, max_keys, tile))[0]


@functools.partial(jax.jit, static_argnames=("normalize_q", "eps"))
def attend(
    q: Float[Array, "tokens heads width"],
    key_sets: tuple[Keys, ...],
    sinks: Float32[Array, "layers heads"],
    rotation: Rotation | None,
    *,
    normalize_q: bool,
    eps: float,
) -> Float[Array, "tokens heads width"]:
    """Computes `sparse_attention`. The first of `key_sets` is the window."""
    has_key = functools.reduce(jnp.logical_or, [(keys.indices >= 0).any(-1) for keys in key_sets])[:, None, None]
    q = jnp.where(has_key, q, 0)  # a padding token's query may be NaN
    if rotation is not None:
        q = rotate(rms(q, eps) if normalize_q else q, rotation).astype(q.dtype)
    sink = jnp.broadcast_to(sinks[key_sets[0].layer].astype(jnp.float32), q.shape[:2])
    row_max = lax.stop_gradient(jnp.maximum(sink, -1e30))  # finite even for a sink of -inf
    state = _Softmax(row_max, jnp.exp(sink - row_max), jnp.zeros(q.shape, jnp.float32))
    for keys in key_sets:
        state = _add_keys(state, q, keys)
    out = state.acc / jnp.where(has_key, state.row_sum[..., None], 1)
    if rotation is not None:
        out = rotate(out, rotation, inverse=True)
    return jnp.where(has_key, out, 0).astype(q.dtype)
