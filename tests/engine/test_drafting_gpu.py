"""V4.1 as the server runs it by default, on the kernels: DSpark, FP8 activations and prefill skipping together."""

import functools

import numpy as np
import pytest

import dsv4jax
from tests.golden.case import relative_errors

pytestmark = pytest.mark.gpu

# The real widths, with a source layer at each ratio and one upper layer.
SMALL_V41 = {
    "num_hidden_layers": 3,
    "compress_ratios": [2, 1, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [],
    "engram_num_embeddings": [],
    "n_routed_experts": 8,
    "vocab_size": 4096,
    "num_nextn_predict_layers": 1,
    "dspark_n_routed_experts": 8,
    "dspark_noise_token_id": 0,
    "dspark_target_layer_ids": [2],
}
CHUNK = 512  # the smallest that is rounded to FP8
load = functools.partial(dsv4jax.load, "flash-4.1", random_weights=True, config_overrides=SMALL_V41)


def test_the_drafter_gives_the_references_logits():
    tokens = np.random.default_rng(0).integers(1, 4096, (1, 48))
    got, expected = (
        np.asarray(load(backend=backend)(tokens, return_drafts=True).draft_logits)[0, :-1]
        for backend in ("auto", "xla")
    )
    errors = relative_errors(got, expected)
    print(f"The median relative error of the drafter's logits is {np.median(errors):.4f}")
    assert np.isfinite(errors).all() and np.median(errors) < 0.05  # the limit of `check` for whole layers


def test_a_drafted_reply_has_the_models_logprobs():
    prompt = np.random.default_rng(0).integers(1, 4096, 3 * CHUNK + 100).tolist()
    model = load(activations="fp8")
    engine = dsv4jax.Engine(model, 2, 2048, CHUNK, cache_tokens=8192, token_buckets=[16], draft_tokens=5)
    (result,) = engine.generate([prompt], dsv4jax.SamplingParams(128, seed=0, ignore_eos=True, logprobs=0))
    stats = engine.stats()
    whole = load(drafter=False)([prompt + result.token_ids], return_logprobs=True)
    expected = np.asarray(whole.logprobs)[0, len(prompt) :]
    gap = np.median(np.abs(expected - result.logprobs))
    unrelated = np.median(np.abs(np.roll(expected, 1) - result.logprobs))
    print(f"{stats.accepted_tokens_total} of {stats.draft_tokens_total} accepted; gap {gap:.4f} of {unrelated:.4f}")
    assert 0 < stats.accepted_tokens_total < stats.draft_tokens_total
    assert 10 * gap < unrelated
