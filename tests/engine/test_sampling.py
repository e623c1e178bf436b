import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4jax.engine.device import sampler
from dsv4jax.engine.device.sampler import PenaltyState, SamplingTensors
from dsv4jax.engine.request import SamplingParams

truncate, draw = jax.jit(sampler.truncate), jax.jit(sampler.draw)


def settings(params, size):
    return SamplingTensors.decode(jnp.asarray([SamplingTensors.encode(p, seed, size) for seed, p in enumerate(params)]))


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x))


def kept_by_sorting(logits, p):
    order = np.argsort(-logits)
    mass = softmax(logits[order].astype(np.float64) / p.temperature)
    keep = (mass >= p.min_p * mass[0]) & (np.arange(len(mass)) < (p.top_k or len(mass)))
    mass = mass * keep / (mass * keep).sum()
    return set(order[keep & ((np.cumsum(mass) - mass < p.top_p) | (p.top_p == 1))].tolist())


def test_truncation_equals_sorting():
    rng = np.random.default_rng(0)
    params = [
        SamplingParams(
            temperature=float(rng.choice([1e-3, 0.5, 1, 4])),
            top_k=int(rng.choice([0, 1, 2, 50, 10**6])),
            top_p=float(rng.choice([1e-9, 0.3, 0.9, 1])),
            min_p=float(rng.choice([0, 0, 0.05, 1])),
        )
        for _ in range(200)
    ]
    logits = rng.standard_normal((200, 500), np.float32) * 3
    for row, got, p in zip(logits, np.asarray(truncate(logits, settings(params, 500))), params, strict=True):
        assert set(np.flatnonzero(got > -np.inf).tolist()) == kept_by_sorting(row, p), p


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_tempered_distribution(varying):
    count, logits = 20000, np.float32([2, 1, 0, -1, -np.inf, 0.5])
    rows, positions = settings([SamplingParams(temperature=1.5)], 6), np.arange(count)
    rows = jax.tree.map(lambda x: jnp.repeat(x, count), rows)
    if varying == "seed":
        rows, positions = rows._replace(seed_low=jnp.arange(count)), np.zeros(count, int)
    seen = np.bincount(draw(np.tile(logits, (count, 1)), rows, positions), minlength=6)
    expected = count * softmax(logits / 1.5)
    assert seen[4] == 0 and ((seen - expected) ** 2 / np.maximum(expected, 1)).sum() < 18.5  # chi-squared, p = 0.001


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-45])
@pytest.mark.parametrize("top_p", [1, 0.5])
def test_no_temperature_is_greedy(temperature, top_p):
    logits = np.random.default_rng(0).standard_normal((4, 100), np.float32) * 50
    rows = settings([SamplingParams(temperature=temperature, top_p=top_p)] * 4, 100)
    np.testing.assert_array_equal(draw(truncate(logits, rows), rows, np.arange(4)), logits.argmax(1))


def test_penalties_and_bias():
    params = SamplingParams(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2, logit_bias={4: 3})
    history = PenaltyState(np.int32([[0, 1, 4, 3, 0]] * 2), np.float32([[0, 0, 0, 0, 3]] * 2))
    got = sampler.adjust(jnp.float32([[4, 4, 4, -4, 4]] * 2), settings([params, SamplingParams()], 5), history)
    np.testing.assert_array_equal(got, [[4, 2, 2 - 0.5 - 0.5, -8 - 0.25 - 0.5, 7], [4, 4, 4, -4, 4]])


def test_the_likeliest_of_a_large_vocabulary():
    logits = np.random.default_rng(0).standard_normal((3, 5000), np.float32)
    logits[0, 130:145] += 10  # most of them in one group
    ids, bits = np.split(
        np.asarray(jax.jit(sampler.report, static_argnums=2)(logits, np.int32([7, 8, 4999]), 20)), 2, 1
    )
    np.testing.assert_array_equal(ids[:, 1:], np.argsort(-logits)[:, :20])
    expected = np.take_along_axis(logits - np.logaddexp.reduce(logits, 1, keepdims=True), ids, 1)
    np.testing.assert_allclose(bits.view(np.float32), expected, atol=1e-4)
