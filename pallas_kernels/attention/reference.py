"""Sparse attention in plain JAX: the oracle, the CPU path and the differentiable path."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.keys import Keys
from pallas_kernels.rotary import Rotation, rms, rotate

_GATHERED_VALUES = 2**25  # bounds the memory of one tile of keys, over all tokens

# A softmax in progress: the largest logit [T, H], the sum of exponentials [T, H] and the weighted values [T, H, d].
type _Softmax = tuple[Array, Array, Array]


def _add_tile(q: Array, keys: Keys, rows: Array, state: _Softmax) -> _Softmax:
    top, total, weighted = state
    dot = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    values = keys.pool.read(keys.layer, rows, q.dtype)
    logits = jnp.where(rows[:, None] >= 0, dot("thd,tkd->thk", q, values) * q.shape[-1] ** -0.5, -jnp.inf)
    new_top = lax.stop_gradient(jnp.maximum(top, logits.max(-1)))
    shrink, weights = jnp.exp(top - new_top), jnp.exp(logits - new_top[..., None])
    weighted = weighted * shrink[..., None] + dot("thk,tkd->thd", weights.astype(q.dtype), values)
    return new_top, total * shrink + weights.sum(-1), weighted


def _add_keys(q: Array, keys: Keys, state: _Softmax) -> _Softmax:
    tokens, width = keys.indices.shape
    tile = min(256, max(16, _GATHERED_VALUES // max(1, tokens * q.shape[-1])))
    if width <= tile:
        return _add_tile(q, keys, keys.indices, state) if width else state
    indices = jnp.pad(keys.indices, ((0, 0), (0, -width % tile)), constant_values=-1)
    longest = keys.counts.max()

    def step(state: _Softmax, start: Array) -> tuple[_Softmax, None]:
        rows = lax.dynamic_slice_in_dim(indices, start, tile, axis=1)
        return lax.cond(start < longest, lambda: _add_tile(q, keys, rows, state), lambda: state), None

    return lax.scan(step, state, jnp.arange(0, width, tile))[0]


@functools.partial(jax.jit, static_argnames="eps")
def attend(
    q: Float[Array, "tokens heads width"],
    key_sets: tuple[Keys, ...],
    sinks: Float32[Array, "layers heads"],
    rotation: Rotation | None,
    *,
    eps: float,
) -> Float[Array, "tokens heads width"]:
    live = functools.reduce(jnp.logical_or, [(keys.indices >= 0).any(-1) for keys in key_sets])[:, None, None]
    q = jnp.where(live, q, 0)
    if rotation is not None:
        q = rotate(rms(q, eps), rotation).astype(q.dtype)
    sink = jnp.broadcast_to(sinks[key_sets[0].layer].astype(jnp.float32), q.shape[:2])
    top = lax.stop_gradient(jnp.maximum(sink, -1e30))  # finite even for a sink of -inf
    state = top, jnp.exp(sink - top), jnp.zeros(q.shape, jnp.float32)
    for keys in key_sets:
        state = _add_keys(q, keys, state)
    _, total, weighted = state
    out = weighted / jnp.where(live, total[..., None], 1)
    if rotation is not None:
        out = rotate(out, rotation, inverse=True)
    return jnp.where(live, out, 0).astype(q.dtype)
