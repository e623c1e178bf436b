"""The hyper-connections in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.pools import Layer
from pallas_kernels.rotary import norm, rms


def sinkhorn(logits: Array, steps: int, eps: float) -> Array:
    """Makes each matrix of `exp(logits)` nearly doubly stochastic, by normalising its rows and its columns in turn.

    On the released weights this has not converged, so the number and the order of the steps are part of the model.
    """

    def normalize(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + eps)

    start = normalize(jax.nn.softmax(logits, -1) + eps, -2)
    return lax.fori_loop(1, steps, lambda _, matrix: normalize(normalize(matrix, -1), -2), start)


def hyper_connect(
    streams: Array,
    branch: Array,
    mixing: Array,
    fn: Array,
    base: Array,
    scale: Array,
    gain: Array,
    layer: Layer,
    *,
    sinkhorn_steps: int,
    eps: float,
    norm_eps: float,
) -> tuple[Array, Array, Array]:
    """Computes `mhc.hyper_connect`."""
    tokens, n, _ = streams.shape
    sources = [branch, *(streams[:, i] for i in range(n))]
    terms = [mixing[:, i, :, None] * source[:, None] for i, source in enumerate(sources)]
    streams = sum(terms[1:], terms[0]).astype(streams.dtype)

    # Row 0 of the logits gives the read weights, row 1 the write weights, and the others the mixing matrix.
    normalized = rms(streams.reshape(tokens, -1), norm_eps)
    projected = jnp.dot(normalized, fn[layer].T, precision="highest").reshape(tokens, -1, n)
    logit_rows = projected.shape[1]
    scales = scale[layer][jnp.minimum(jnp.arange(logit_rows), 2)]
    logits = projected * scales[:, None] + base[layer].reshape(-1, n)
    read_weights = jax.nn.sigmoid(logits[:, 0]) + eps
    x = norm((read_weights[:, :, None] * streams).sum(1).astype(streams.dtype), gain[layer], norm_eps)
    if logit_rows > 1:
        write_weights = 2 * jax.nn.sigmoid(logits[:, 1:2])
        mixing = jnp.concatenate([write_weights, sinkhorn(logits[:, 2:], sinkhorn_steps, eps)], 1)
    return streams, x, mixing
