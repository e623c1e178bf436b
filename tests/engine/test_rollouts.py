"""What reinforcement learning needs of the engine: its choices, new weights, and its memory."""

import dataclasses
import threading
import weakref
from unittest import mock

import jax
import numpy as np
import pytest

import dsv4jax
from dsv4jax.engine.runner.compiler import Compiler
from tests.support.dense import dense_model
from tests.support.small import SMALL_NANO

pytestmark = pytest.mark.xdist_group("rollouts")

PARAMS = dsv4jax.SamplingParams(max_tokens=12, seed=0, ignore_eos=True, logprobs=0)
PROMPTS = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (300, 250, 251, 252, 253, 254)]


@pytest.fixture(scope="module")
def model():
    small = SMALL_NANO | {"num_attention_heads": 2, "index_n_heads": 2, "sliding_window": 8}
    options = {"random_weights": True, "config_overrides": small, "weight_format": "dense", "drafter": False}
    model = dsv4jax.load("nano", 2, "float32", False, "xla", **options)
    return dsv4jax.add_lora(model, 2, ["attn.wo_a", "ffn.shared_w13"])


@pytest.fixture(scope="module")
def engine(model):
    """With three pages a device, three requests cannot all cross into a second."""
    engine = dsv4jax.Engine(model, 6, 512, 64, cache_tokens=768, record_selections=True)
    engine._runner.buckets = [64]
    return engine


def replay(model, prompt, result, experts, selections=None):
    """The logprobs of the result's tokens, and the choices made. Padded, so that calls share a program."""
    tokens, given = np.zeros((1, 320), int), np.full((1, 320, 2, 2), -1)
    fed = [*prompt, *result.token_ids[:-1]]
    tokens[0, : len(fed)], given[0, : len(fed)] = fed, experts
    if selections is not None:
        selections = np.pad(selections, [(0, 320 - len(fed)), (0, 0), (0, 0)])[None]
    out = model(tokens, [len(fed)], experts=given, selections=selections, return_experts=True, return_selections=True)
    logprobs = np.asarray(jax.nn.log_softmax(out.logits))[0, np.arange(len(prompt) - 1, len(fed)), result.token_ids]
    return logprobs, np.asarray(out.experts)[0, : len(fed)], np.asarray(out.selections)[0, : len(fed)]


def test_a_rollouts_choices_reproduce_it_cold_cached_or_preempted(model, engine):
    (cold,), (cached,) = (engine.generate(PROMPTS[:1], PARAMS) for _ in range(2))
    crowded = engine.generate(PROMPTS[1:], PARAMS)
    assert (cold.cached_tokens, cached.cached_tokens) == (0, 256) and engine.stats().preemptions_total > 0
    for prompt, result in zip([PROMPTS[0], *PROMPTS], [cold, cached, *crowded], strict=True):
        logprobs, experts, selections = replay(model, prompt, result, -1)
        np.testing.assert_array_equal(result.experts, experts)
        np.testing.assert_array_equal(np.sort(result.selections), np.sort(selections))
        np.testing.assert_allclose(logprobs, result.logprobs, atol=1e-3)
    np.testing.assert_allclose(replay(model, PROMPTS[0], cold, cold.experts)[0], cold.logprobs, atol=1e-3)
    edited, *_ = replay(model, PROMPTS[0], cold, (cold.experts + 1) % 4)
    assert np.abs(edited - cold.logprobs).max() > 0.1


@pytest.mark.extra
def test_a_rollouts_selections_can_be_replayed_as_they_come(model, engine):
    (result,) = engine.generate(PROMPTS[:1], PARAMS)
    same, shifted = (
        replay(model, PROMPTS[0], result, -1, result.selections - shift)[0] for shift in (0, result.selections > 0)
    )
    assert np.abs(same - result.logprobs).max() < 1e-3 < np.abs(shifted - result.logprobs).max()


def test_an_update_swaps_every_weight_without_compiling(model, engine):
    rng = np.random.default_rng(0)

    def change(path, leaf):
        values, name = np.asarray(leaf), jax.tree_util.keystr(path)
        if values.dtype != np.float32:
            return jax.device_put(values[:, ::-1], leaf.sharding)  # the hash table and the placement
        noise = rng.standard_normal(values.shape, np.float32) * (0.1 if "lora" in name else 0.3 * values.std())
        return jax.device_put(values + noise, leaf.sharding)

    changed = jax.tree.map_with_path(change, model)
    (before,) = engine.generate(PROMPTS[:1], PARAMS)
    with mock.patch.object(Compiler, "trace", side_effect=AssertionError("compiled")):
        engine.update_weights(changed)
        (after,) = engine.generate(PROMPTS[:1], PARAMS)
        engine.update_weights(lambda: model)
        (restored,) = engine.generate(PROMPTS[:1], PARAMS)
    assert after.cached_tokens == 0 and after.token_ids != before.token_ids == restored.token_ids
    np.testing.assert_allclose(replay(changed, PROMPTS[0], after, -1)[0], after.logprobs, atol=1e-3)


def test_an_update_may_come_from_a_checkpoint_that_names_another_chat_encoder(model, engine):
    other = jax.tree.map(lambda leaf: leaf, model)
    other.setup = dataclasses.replace(model.setup, config=dataclasses.replace(model.config, chat_encoder="0731"))
    engine._runner.executor.weights.check_fits(other)
    other.setup = dataclasses.replace(model.setup, config=dataclasses.replace(model.config, hc_eps=0.5))
    with pytest.raises(ValueError, match=r"hc_eps=0\.5"):
        engine.update_weights(other)


def test_an_update_that_does_not_fit_changes_nothing(model, engine):
    (before,) = engine.generate(PROMPTS[:1], PARAMS)
    with pytest.raises(ValueError, match=r"head\.lora_a.* is float32\[1, 2, 128\] in the model, but absent"):
        engine.update_weights(dsv4jax.add_lora(model, 2, ["head"]))
    with pytest.raises(TypeError, match="takes a Model"):
        engine.update_weights({})
    with pytest.raises(ZeroDivisionError):
        engine.update_weights(lambda: 1 / 0)
    (after,) = engine.generate(PROMPTS[:1], PARAMS)
    assert after.cached_tokens == 256 and after.token_ids == before.token_ids


def test_nothing_in_an_engine_keeps_its_first_weights_from_sleeping():
    model = dense_model(2)
    arrays = list(map(weakref.ref, jax.tree.leaves((model.ffn.w13, model.embed, model.drafter.ffn.w2))))
    engine = dsv4jax.Engine(model, draft_tokens=1, admission="routing", max_prefill_delay_ms=50, host_cache_gb=0.1)
    del model
    engine.sleep(2)
    assert not any(array() is not None for array in arrays)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_memory_and_waking_up_compiles_nothing(model, engine, level):
    (before,) = engine.generate(PROMPTS[:1], PARAMS)
    engine.update_weights(jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), model))  # its own copy
    executor = engine._runner.executor
    arrays = list(map(weakref.ref, jax.tree.leaves((engine.model.ffn.w13, engine.model.embed, executor.state.cache))))
    counts = engine.expert_counts()
    with mock.patch.object(Compiler, "trace", side_effect=AssertionError("compiled")):
        engine.sleep(level)
        assert engine.sleeping and not any(array() is not None for array in arrays)
        with pytest.raises(RuntimeError, match="asleep"):
            engine.generate(PROMPTS[:1], PARAMS)
        result, done = dsv4jax.Result(), threading.Event()
        engine.start()
        engine.submit(PROMPTS[0], PARAMS, lambda piece: (result.extend(piece), piece.finish_reason and done.set()))
        engine.resume()
        engine.wake_up(["weights"])
        if level == 2:
            with pytest.raises(ValueError, match="must be updated first"):
                engine.wake_up()
            engine.update_weights(model)
        assert engine.sleeping and engine.stats().waiting == 1
        np.testing.assert_array_equal(engine.expert_counts(), counts)
        engine.wake_up()
        assert done.wait(60) and not engine.sleeping
        engine.close()
    assert (result.token_ids, result.cached_tokens) == (before.token_ids, 0)
    np.testing.assert_allclose(result.logprobs, before.logprobs, atol=1e-3)
