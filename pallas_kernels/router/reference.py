"""The router in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.pools import Layer

# Below this, softplus(x) equals exp(x) in float32. Logarithms keep the weights finite where that underflows.
LINEAR_BELOW = -20.0


def _log_scores(logits: Array) -> Array:
    """Returns `log(sqrt(softplus(logits)))`."""
    softplus = jax.nn.softplus(jnp.maximum(logits, LINEAR_BELOW))
    return jnp.where(logits < LINEAR_BELOW, logits, jnp.log(softplus)) / 2


def weigh(logits: Array, experts: Array, scale: float) -> Array:
    """Returns the weights that `route` would give to these experts, and 0 for -1."""
    weights = scale * jax.nn.softmax(_log_scores(jnp.take_along_axis(logits, experts, 1)))
    return jnp.where(experts >= 0, weights, 0)


def route(
    logits: Array, token_ids: Array, table: Array, bias: Array, layer: Layer, *, scale: float
) -> tuple[Array, Array]:
    """Computes `router.route`."""
    hash_layers, _, k = table.shape
    log_scores = _log_scores(logits)
    experts = jnp.zeros((len(logits), k), jnp.int32)
    if len(bias):
        experts = lax.top_k(jnp.exp(log_scores) + bias[jnp.maximum(layer - hash_layers, 0)], k)[1]
    if hash_layers:
        experts = jnp.where(layer < hash_layers, table[jnp.minimum(layer, hash_layers - 1), token_ids], experts)
    weights = scale * jax.nn.softmax(jnp.take_along_axis(log_scores, experts, 1))
    is_token = token_ids[:, None] >= 0
    return jnp.where(is_token, experts, -1), jnp.where(is_token, weights, 0)
