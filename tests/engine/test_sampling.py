import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4jax.engine.device import sampler
from dsv4jax.engine.device.inputs import SAMPLING
from dsv4jax.engine.device.outputs import logprobs_layout
from dsv4jax.engine.device.state import PenaltyState
from dsv4jax.engine.request import SamplingParams
from dsv4jax.engine.runner.input_builder import pack_sampling

truncate, sample = jax.jit(sampler.truncate), jax.jit(sampler.sample)


def settings(params, size):
    return SAMPLING.unpack(np.stack([pack_sampling(p, seed, size) for seed, p in enumerate(params)]))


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
def test_samples_follow_the_tempered_distribution(varying):
    count, logits = 20000, np.float32([2, 1, 0, -1, -np.inf, 0.5])
    rows, positions = settings([SamplingParams(temperature=1.5)], 6), np.arange(count)
    rows = jax.tree.map(lambda x: np.repeat(x, count, axis=0), rows)
    if varying == "seed":
        rows.seed[:, 1] = np.arange(count)
        positions = np.zeros(count, int)
    seen = np.bincount(sample(np.tile(logits, (count, 1)), rows, positions), minlength=6)
    expected = count * softmax(logits / 1.5)
    assert seen[4] == 0 and ((seen - expected) ** 2 / np.maximum(expected, 1)).sum() < 18.5  # chi-squared, p = 0.001


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-45])
@pytest.mark.parametrize("top_p", [1, 0.5])
def test_no_temperature_is_greedy(temperature, top_p):
    logits = np.random.default_rng(0).standard_normal((4, 100), np.float32) * 50
    rows = settings([SamplingParams(temperature=temperature, top_p=top_p)] * 4, 100)
    np.testing.assert_array_equal(sample(truncate(logits, rows), rows, np.arange(4)), logits.argmax(1))


def test_penalties_and_bias():
    params = SamplingParams(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2, logit_bias={4: 3})
    history = PenaltyState(np.int32([[0, 1, 4, 3, 0]] * 2), np.float32([[0, 0, 0, 0, 3]] * 2))
    got = jax.jit(sampler.apply_penalties)(
        jnp.float32([[4, 4, 4, -4, 4]] * 2), settings([params, SamplingParams()], 5), history
    )
    np.testing.assert_array_equal(got, [[4, 2, 2 - 0.5 - 0.5, -8 - 0.25 - 0.5, 7], [4, 4, 4, -4, 4]])


def test_the_likeliest_of_a_large_vocabulary():
    logits = np.random.default_rng(0).standard_normal((3, 5000), np.float32)
    logits[0, 130:145] += 10  # most of them in one group
    packed = jax.jit(sampler.packed_logprobs, static_argnums=2)(logits, np.int32([7, 8, 4999]), 20)
    ids, logprobs = logprobs_layout(20).unpack(np.asarray(packed))
    np.testing.assert_array_equal(ids[:, 1:], np.argsort(-logits)[:, :20])
    expected = np.take_along_axis(logits - np.logaddexp.reduce(logits, 1, keepdims=True), ids, 1)
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(("seed", "words"), [(5, [0, 5]), (2**63 + 5, [2**31, 5]), (-1, [2**32 - 1, 2**32 - 1])])
def test_a_seed_keeps_all_its_64_bits(seed, words):
    assert SAMPLING.unpack(pack_sampling(SamplingParams(), seed, 5)).seed.view(np.uint32).tolist() == words


def test_what_the_host_packs_the_device_unpacks_and_packs_again():
    params = [SamplingParams(temperature=0.5, top_k=7), SamplingParams(top_p=0.25, presence_penalty=-1)]
    packed = np.stack([pack_sampling(p, seed, 100) for seed, p in enumerate(params)])
    fields = jax.jit(SAMPLING.unpack)(packed)
    assert fields.temperature.tolist() == [0.5, 1] and fields.presence_penalty.tolist() == [0, -1]
    assert fields.top_k.tolist() == [7, 0] and fields.penalized.tolist() == [0, 1]
    np.testing.assert_array_equal(jax.jit(SAMPLING.pack)(fields), packed)
    with pytest.raises(ValueError, match="the layout has 10 words"):
        SAMPLING.unpack(packed[:, 1:])
