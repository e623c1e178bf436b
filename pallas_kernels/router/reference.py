"""The router in plain JAX."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.pools import Layer

# Below this, softplus(x) equals exp(x) in float32. Logarithms keep the weights finite where that underflows.
LINEAR_BELOW = -20.0


class Cargo(NamedTuple):
    """What the router needs to pack each token with its choices.

    Attributes:
        x: The tokens, as the experts take them.
        slots: The slots that hold each expert. An expert with fewer replicas repeats them.
        first_turn: The replica that the first token takes. The others take theirs in turn.
    """

    x: Float[Array, "tokens width"]
    slots: Int32[Array, "layers experts replicas"]
    first_turn: Int32[Array, ""] | int


def to_slots(experts: Array, slots: Array, layer: Layer, *, first_turn: Array | int) -> Array:
    """Returns the slot of each of the choices [..., tokens, k], or -1. The other arguments are as in `Cargo`."""
    turn = (jnp.arange(experts.shape[-2])[:, None] + first_turn) % slots.shape[2]
    return jnp.where(experts >= 0, slots[layer, experts, turn], -1)


def _log_scores(logits: Array) -> Array:
    """Returns `log(sqrt(softplus(logits)))`."""
    softplus = jax.nn.softplus(jnp.maximum(logits, LINEAR_BELOW))
    return jnp.where(logits < LINEAR_BELOW, logits, jnp.log(softplus)) / 2


def _normalize(log_scores: Array, eps: float) -> Array:
    """Returns each score divided by the sum of its row and `eps`."""
    if not eps:
        return jax.nn.softmax(log_scores)
    return jax.nn.softmax(jnp.pad(log_scores, ((0, 0), (0, 1)), constant_values=math.log(eps)))[:, :-1]


def weigh(logits: Array, experts: Array, scale: float, eps: float = 0.0) -> Array:
    """Returns the weights that `route` would give to these experts, and 0 for -1."""
    weights = scale * _normalize(_log_scores(jnp.take_along_axis(logits, experts, 1)), eps)
    return jnp.where(experts >= 0, weights, 0)


def backward(
    cotangent: tuple[Array, ...], result: tuple[Array, ...], logits: Array, *others: object, scale: float, eps: float
) -> tuple[Array | None, ...]:
    """Is a `Backward` for `route`. It keeps the kernel's choices, which a near tie could make differ from these."""
    _, pullback = jax.vjp(lambda logits: weigh(logits, result[0], scale, eps), logits)
    return *pullback(cotangent[1]), *[None] * len(others)


def scores(logits: Array) -> Array:
    """Returns each expert's score, without the bias."""
    return jnp.exp(_log_scores(logits))


def route(
    logits: Array, token_ids: Array, table: Array, bias: Array, layer: Layer, *, scale: float, eps: float
) -> tuple[Array, Array]:
    """Computes `router.route`."""
    hash_layers, _, k = table.shape
    log_scores = _log_scores(logits)
    experts = jnp.zeros((len(logits), k), jnp.int32)
    if len(bias):
        experts = lax.top_k(jnp.exp(log_scores) + bias[jnp.maximum(layer - hash_layers, 0)], k)[1]
    if hash_layers:
        experts = jnp.where(layer < hash_layers, table[jnp.minimum(layer, hash_layers - 1), token_ids], experts)
    weights = scale * _normalize(jnp.take_along_axis(log_scores, experts, 1), eps)
    is_token = token_ids[:, None] >= 0
    return jnp.where(is_token, experts, -1), jnp.where(is_token, weights, 0)
