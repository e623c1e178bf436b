import time

import numpy as np
import pytest

import dsv4jax


@pytest.mark.gpu
def test_a_million_tokens_prefill_and_decode_with_default_sizes():
    overrides = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "n_routed_experts": 8, "num_hash_layers": 1}
    overrides["max_position_embeddings"] = 2**20 + 256
    engine = dsv4jax.Engine(dsv4jax.load("flash", random_weights=True, config_overrides=overrides, backend="pallas"))
    prompt = np.random.default_rng(0).integers(129280, size=2**20).tolist()
    params = dsv4jax.SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)
    start = time.perf_counter()
    (cold,) = engine.generate([prompt], params)
    print(f"{time.perf_counter() - start:.0f} s with compilation, {engine.limits}")
    (again,) = engine.generate([prompt], params)
    assert len(cold.token_ids) == 8 and np.isfinite(cold.logprobs).all()
    assert again.cached_tokens == 2**20 - 256
    assert abs(again.logprobs[0] - cold.logprobs[0]) < 0.2
