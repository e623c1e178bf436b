"""The hyper-connections in plain JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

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


def write_back(streams: Array, branch: Array, mixing: Array) -> Array:
    """Computes `mhc.write_back`."""
    sources = [branch, *(streams[:, i] for i in range(streams.shape[1]))]
    terms = [mixing[:, i, :, None] * source[:, None] for i, source in enumerate(sources)]
    return sum(terms[1:], terms[0]).astype(streams.dtype)


def read_streams(
    streams: Float[Array, "tokens n hidden"], read: Float32[Array, "tokens n"]
) -> Float[Array, "tokens hidden"]:
    """Returns the sum of the streams, weighted by `read`, before any norm."""
    return (read[:, :, None] * streams).sum(1).astype(streams.dtype)


def hyper_connect(
    streams: Array,
    branch: Array,
    mixing: Array,
    read: Array | None,
    fn: Array,
    base: Array,
    scale: Array,
    gain: Array,
    layer: Layer,
    *,
    sinkhorn_steps: int,
    eps: float,
    norm_eps: float,
) -> tuple[Array, Array, Array, Array | None]:
    """Computes `mhc.hyper_connect`."""
    streams = write_back(streams, branch, mixing)
    projected = jnp.dot(rms(streams.reshape(len(streams), -1), norm_eps), fn[layer].T, precision="highest")
    iterate = functools.partial(sinkhorn, steps=sinkhorn_steps, eps=eps)
    read_weights, mixing = weigh(projected, mixing, base[layer], scale[layer], sinkhorn=iterate, eps=eps)
    x = norm(read_streams(streams, read_weights if read is None else read), gain[layer], norm_eps)
    return streams, x, mixing, None if read is None else read_weights


def weigh(
    projected: Array, mixing: Array, base: Array, scale: Array, *, sinkhorn: Callable[[Array], Array], eps: float
) -> tuple[Array, Array]:
    """Returns the read weights and the next `mixing`, given the streams' projection by `fn` and one layer's weights."""
    tokens, _, n = mixing.shape
    # Row 0 of the logits gives the read weights, row 1 the write weights, and the others the mixing matrix.
    projected = projected.reshape(tokens, -1, n)
    logit_rows = projected.shape[1]
    scales = scale[jnp.minimum(jnp.arange(logit_rows), 2)]
    logits = projected * scales[:, None] + base.reshape(-1, n)
    if logit_rows > 1:
        write_weights = 2 * jax.nn.sigmoid(logits[:, 1:2])
        mixing = jnp.concatenate([write_weights, sinkhorn(logits[:, 2:])], 1)
    return jax.nn.sigmoid(logits[:, 0]) + eps, mixing
