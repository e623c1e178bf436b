import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.pools import Layer
from pallas_kernels.rotary import norm, rms


def sinkhorn(logits: Array, steps: int, eps: float) -> Array:
    """It has not converged on the released weights, so the count and the order of the steps are part of the model."""

    def normalize(c: Array, axis: int) -> Array:
        return c / (c.sum(axis, keepdims=True) + eps)

    start = normalize(jax.nn.softmax(logits, -1) + eps, -2)
    return lax.fori_loop(1, steps, lambda _, c: normalize(normalize(c, -1), -2), start)


def hyper_connect(
    streams: Array,
    branch: Array,
    mixing: Array,
    fn: Array,
    base: Array,
    scale: Array,
    gain: Array,
    layer: Layer,
    sinkhorn_steps: int,
    eps: float,
    norm_eps: float,
) -> tuple[Array, Array, Array]:
    tokens, n, _ = streams.shape
    sources = [branch, *(streams[:, i] for i in range(n))]
    terms = [mixing[:, i, :, None] * source[:, None] for i, source in enumerate(sources)]
    streams = sum(terms[1:], terms[0]).astype(streams.dtype)

    m = jnp.dot(rms(streams.reshape(tokens, -1), norm_eps), fn[layer].T, precision="highest").reshape(tokens, -1, n)
    scales = scale[layer][jnp.minimum(jnp.arange(m.shape[1]), 2)]
    logits = m * scales[:, None] + base[layer].reshape(-1, n)
    pre = jax.nn.sigmoid(logits[:, 0]) + eps
    x = norm((pre[:, :, None] * streams).sum(1).astype(streams.dtype), gain[layer], norm_eps)
    if m.shape[1] > 1:
        mixing = jnp.concatenate([2 * jax.nn.sigmoid(logits[:, 1:2]), sinkhorn(logits[:, 2:], sinkhorn_steps, eps)], 1)
    return streams, x, mixing
