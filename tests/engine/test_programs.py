"""The engine as a whole: its sizes and its compilations."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

import dsv4jax
from dsv4jax.cache.cache import Capacity
from dsv4jax.checkpoint.load import make_context
from dsv4jax.config import FLASH
from dsv4jax.engine.device import step as programs
from dsv4jax.engine.runner import sizing
from dsv4jax.engine.runner.executor import Executor
from dsv4jax.engine.runner.runner import token_buckets
from pallas_kernels.backend import H100, Backend


def mixed_requests(count):
    rng = np.random.default_rng(0)
    options = {
        "temperature": [0.0, 0.7], "top_p": [1.0, 0.8], "top_k": [0, 5], "seed": [None, 3], "logprobs": [None, 0, 4],
        "prompt_logprobs": [None, None, 1], "presence_penalty": [0.0, 1.0], "logit_bias": [{}, {5: 2.0}],
        "max_tokens": [1, 3],
    }  # fmt: skip
    prompts = [rng.integers(384, size=rng.choice([1, 2, 9, 20])).tolist() for _ in range(count)]
    return prompts, [
        dsv4jax.SamplingParams(**{k: v[rng.integers(len(v))] for k, v in options.items()}) for _ in prompts
    ]


def output_addresses(engine):
    return [x.addressable_data(0).unsafe_buffer_pointer() for x in engine._runner.executor._reused.values()]


def test_nothing_compiles_after_warm_up_or_on_a_second_start(tmp_path, caplog):
    small = {"num_hidden_layers": 1, "compress_ratios": [4], "hidden_size": 128, "o_groups": 1, "n_routed_experts": 8}
    model = dsv4jax.load(mesh=8, random_weights=True, config_overrides=small)
    make = functools.partial(dsv4jax.Engine, model, 16, 64, 8)
    greedy = ["Hello"], dsv4jax.SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    first = make()
    first.warm_up(cache_dir=tmp_path)
    addresses = output_addresses(first)
    with jax.no_tracing(), mock.patch.object(Executor, "lower", side_effect=AssertionError("compiled")):
        assert all(result.finish_reason in ("stop", "length") for result in first.generate(*mixed_requests(200)))
    assert addresses and output_addresses(first) == addresses  # or a GPU would record its graphs again in every step

    (damaged,) = tmp_path.rglob("set_tables.pickle")
    damaged.write_bytes(damaged.read_bytes()[:100])
    second = make()
    with mock.patch.object(Executor, "lower", autospec=True, side_effect=Executor.lower) as lower:
        second.warm_up(cache_dir=tmp_path)
    assert [call.args[1] for call in lower.call_args_list] == ["set_tables"] and "Compiling again" in caplog.text
    assert second.generate(*greedy) == first.generate(*greedy)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("chunk_size", [1, 3, 8, 127, 129, 4096])
def test_buckets_rise_to_the_chunk_size(chunk_size, on_gpu):
    buckets = token_buckets(chunk_size, on_gpu)
    assert buckets == sorted(set(buckets)) and buckets[-1] == chunk_size


def limits_on_a_gpu(free_gigabytes, max_context=None, cache_tokens=None):
    setup = make_context(FLASH, 8, "bfloat16", True, Backend("pallas", H100))
    with mock.patch.object(sizing, "_free_gpu_bytes", return_value=int(free_gigabytes * 1e9)):
        return setup, sizing.plan_limits(setup, None, max_context, None, cache_tokens)


def test_the_cache_takes_the_memory_that_is_left():
    setup, limits = limits_on_a_gpu(50)
    capacity = Capacity(limits.slots, limits.pages, limits.window_blocks, limits.max_context)
    state = jax.eval_shape(lambda: programs.State.zeros(setup, capacity, limits.chunk_size))
    used = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert 48e9 < used + sizing.scratch_bytes(setup, limits.slots, limits.chunk_size, limits.max_context) < 50e9
    assert limits.max_context == 2**20


def test_a_small_gpu_gets_a_shorter_context_or_a_reason():
    assert 0 < (limits := limits_on_a_gpu(13)[1]).max_context == limits.pages * 256 < 2**20
    with pytest.raises(ValueError, match=r"max_context 1048576 exceeds the \d+ tokens"):
        limits_on_a_gpu(13, max_context=2**20)
    with pytest.raises(ValueError, match=r"5\.0 GB free and needs"):
        limits_on_a_gpu(5)
    with pytest.raises(ValueError, match="cache_tokens must be a positive integer, not 0"):
        limits_on_a_gpu(50, cache_tokens=0)
