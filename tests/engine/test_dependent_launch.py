"""A step whose kernels start early must give the bits of one whose kernels run in turn."""

import contextlib

import numpy as np
import pytest

from dsv4jax.config import FLASH, FLASH_41
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.diagnose.workload import Workload, fill_cache
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from pallas_kernels import overlap

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not overlap.SUPPORTED, reason="needs JAX 0.12")]

SMALL = {"num_hidden_layers": 4, "n_routed_experts": 64, "vocab_size": 8192, "num_nextn_predict_layers": 0}
V4 = SMALL | {"compress_ratios": [4, 128, 4, 128], "num_hash_layers": 1}
V41 = SMALL | {
    "compress_ratios": [1, 1, 1, 1],
    "kv_source_layer_ids": [0],
    "index_source_layer_ids": [0],
    "candidate_source_layer_id": 0,
    "engram_layer_ids": [],
    "engram_num_embeddings": [],
}
STEPS = 300  # enough to end a group of 128 tokens, and for a race to show


def logprobs(model, requests):
    limits = plan_limits(model.setup, requests, max_context=8192, chunk_size=requests, cache_tokens=requests * 8192)
    runner = DeviceRunner(model, limits)
    fill_cache(runner)
    workload = Workload(runner, requests, context=4096)
    return np.array([runner.launch([], workload.next_spans()).wait().sampled.logprobs for _ in range(STEPS)])


@pytest.mark.parametrize(
    ("config", "overrides", "requests"), [(FLASH, V4, 1), (FLASH, V4, 32), (FLASH_41, V41, 8)], ids=["1", "32", "v41"]
)
def test_starting_early_changes_no_bit(monkeypatch, config, overrides, requests):
    model = one_rank(config.override(overrides), 8, "pallas")
    early = logprobs(model, requests)
    monkeypatch.setattr(overlap, "dependent_launch", contextlib.nullcontext)
    in_turn = logprobs(model, requests)
    assert np.isfinite(early).all() and len(np.unique(early)) > STEPS // 2
    np.testing.assert_array_equal(early, in_turn)
