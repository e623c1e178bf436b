"""Samples tokens on the device. A sample depends on the request's seed and the token's position, not on the batch."""

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from dsv4jax.config.units import cdiv
from dsv4jax.engine.device.inputs import SamplingTensors
from dsv4jax.engine.device.outputs import Logprobs, logprobs_layout
from dsv4jax.engine.device.state import PER_GENERATED, PenaltyState

MASK_BITS = 32  # tokens in one word of a grammar's bitmask
_GROUP = 128  # logits that one maximum stands for in the search for the likeliest tokens
_BITS_PER_PASS = 3  # of a threshold's 31, in the search for it
_SEARCH_PASSES = cdiv(31, _BITS_PER_PASS)

type Logits = Float32[Array, "rows vocabulary"]


def sample(logits: Logits, sampling: SamplingTensors, positions: Int32[Array, "rows"]) -> Int32[Array, "rows"]:
    """Samples each row at its temperature with the Gumbel-max trick. A temperature of 0 takes the likeliest token."""
    chex.assert_equal_shape_prefix([logits, sampling.temperature, positions], 1)

    def gumbel_noise(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:])

    noise = jax.vmap(gumbel_noise)(sampling.seed.view(jnp.uint32), positions)
    noise = jnp.where(sampling.temperature[:, None] > 0, noise, 0)
    return jnp.argmax(_apply_temperature(logits, sampling.temperature) + noise, axis=1)


def _apply_temperature(logits: Logits, temperature: Float32[Array, "rows"]) -> Logits:
    # Subtracting the maximum first keeps a tiny temperature from overflowing.
    return (logits - logits.max(1, keepdims=True)) / jnp.maximum(temperature, 1e-30)[:, None]


def apply_penalties(logits: Logits, sampling: SamplingTensors, penalties: PenaltyState) -> Logits:
    """Applies the logit bias and then the repetition, frequency and presence penalties, in vLLM's order."""
    chex.assert_equal_shape([logits, penalties.counts, penalties.bias])
    generated = penalties.counts // PER_GENERATED
    repetition = sampling.repetition_penalty[:, None]
    x = logits + penalties.bias
    x = jnp.where(penalties.counts > 0, jnp.where(x > 0, x / repetition, x * repetition), x)
    x -= sampling.frequency_penalty[:, None] * generated + sampling.presence_penalty[:, None] * (generated > 0)
    # The slot of a request without penalties still holds the counts of an earlier request.
    return jnp.where(sampling.penalized[:, None] > 0, x, logits)


def apply_bitmask(logits: Logits, allowed: Int32[Array, "rows words"]) -> Logits:
    """Sends token i to minus infinity, unless bit `i % 32` of word `i // 32` is set."""
    rows, vocab_size = logits.shape
    chex.assert_shape(allowed, (rows, cdiv(vocab_size, MASK_BITS)))
    bits = (allowed[:, :, None] >> jnp.arange(MASK_BITS)) & 1
    return jnp.where(bits.reshape(rows, -1)[:, :vocab_size] > 0, logits, -jnp.inf)


def truncate(logits: Logits, sampling: SamplingTensors) -> Logits:
    """Sends the tokens that min-p, top-k and then top-p exclude to minus infinity. Tokens tied at a cut all stay."""
    top_k = sampling.top_k[:, None]
    top_p = sampling.top_p[:, None]
    scaled = _apply_temperature(logits, sampling.temperature)
    mass = jnp.exp(scaled)  # relative to the likeliest token's
    # The bits of non-negative floats are in the floats' order, so a search over integers finds a cut exactly.
    distance = lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)

    kept: Bool[Array, "rows vocabulary"] = mass >= sampling.min_p[:, None]
    kept &= (top_k == 0) | (distance <= _threshold(distance, jnp.ones_like(mass), top_k))
    mass = jnp.where(kept, mass, 0)
    kept &= (top_p >= 1) | (distance <= _threshold(distance, mass, top_p * mass.sum(1, keepdims=True)))
    return jnp.where(kept, logits, -jnp.inf)


def _threshold(distance: Int32[Array, "rows vocabulary"], weights: Logits, wanted: Array) -> Int32[Array, "rows 1"]:
    """Returns the least distance within which the tokens weigh `wanted`. It is a radix search, and needs no sort."""

    def find_digit(index: Array, low: Array) -> Array:
        unit = 1 << (_BITS_PER_PASS * (_SEARCH_PASSES - 1 - index))
        # The first pass has only one bit to find, and a larger digit would overflow.
        digits = [jnp.where(index == 0, 1, digit) for digit in range(1, 2**_BITS_PER_PASS)]
        below = [jnp.where(distance < low + digit * unit, weights, 0).sum(1, keepdims=True) for digit in digits]
        too_light = sum(weight < wanted for weight in below)
        return low + jnp.minimum(too_light, digits[-1]) * unit

    return lax.fori_loop(0, _SEARCH_PASSES, find_digit, jnp.zeros((len(distance), 1), jnp.int32))


def packed_logprobs(logits: Logits, tokens: Int32[Array, "rows"], top: int) -> Int32[Array, "rows words"]:
    """Returns the log probabilities of each row's token and of its `top` likeliest, packed by `logprobs_layout`."""
    chex.assert_shape(tokens, (len(logits),))
    token_ids = tokens[:, None]
    if top:
        token_ids = jnp.concatenate([token_ids, _likeliest(logits, top)], axis=1)
    logprobs = jnp.take_along_axis(logits, token_ids, axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True)
    return logprobs_layout(top).pack(Logprobs(token_ids, logprobs))


def _likeliest(logits: Logits, top: int) -> Int32[Array, "rows top"]:
    rows, vocab_size = logits.shape
    if vocab_size <= top * _GROUP:
        return lax.top_k(logits, top)[1]
    # The likeliest tokens lie in the groups with the largest maxima, and two short top-ks cost less than a long one.
    padded = jnp.pad(logits, ((0, 0), (0, -vocab_size % _GROUP)), constant_values=-jnp.inf)
    grouped = padded.reshape(rows, -1, _GROUP)
    _, groups = lax.top_k(grouped.max(2), top)
    candidates = jnp.take_along_axis(grouped, groups[:, :, None], axis=1).reshape(rows, -1)
    _, best = lax.top_k(candidates, top)
    return jnp.take_along_axis(groups, best // _GROUP, axis=1) * _GROUP + best % _GROUP
