"""The engine as a whole: its sizes, its compilations, and its step at real size."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import dsv4jax
from dsv4jax.cache.cache import Capacity
from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import stacks
from dsv4jax.checkpoint.load import make_setup
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.config import FLASH, PRO
from dsv4jax.engine import programs, sizing
from dsv4jax.engine.compiled import Compiled
from dsv4jax.engine.runner import token_buckets
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import BY_REQUEST, weight_specs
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


@pytest.mark.parametrize("mesh", [1, 8])
def test_nothing_compiles_after_warm_up_or_on_a_second_start(tmp_path, caplog, mesh):
    model = dsv4jax.load(mesh=mesh, config_overrides={"num_hidden_layers": 1, "compress_ratios": [4]})
    make = functools.partial(dsv4jax.Engine, model, max_batch_size=2 * mesh, max_context=64, chunk_size=8)
    greedy = ["Hello"], dsv4jax.SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    first = make()
    first.warm_up(cache_dir=tmp_path)
    with jax.no_tracing(), mock.patch.object(Compiled, "lower", side_effect=AssertionError("compiled")):
        assert all(result.finish_reason in ("stop", "length") for result in first.generate(*mixed_requests(200)))

    (damaged,) = tmp_path.rglob("set_tables.pickle")
    damaged.write_bytes(damaged.read_bytes()[:100])
    second = make()
    with mock.patch.object(Compiled, "lower", autospec=True, side_effect=Compiled.lower) as lower:
        second.warm_up(cache_dir=tmp_path)
    assert [call.args[1] for call in lower.call_args_list] == ["set_tables"] and "Compiling again" in caplog.text
    assert second.generate(*greedy) == first.generate(*greedy)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("chunk_size", [1, 3, 8, 127, 129, 4096])
def test_buckets_rise_to_the_chunk_size(chunk_size, on_gpu):
    buckets = token_buckets(chunk_size, on_gpu)
    assert buckets == sorted(set(buckets)) and buckets[-1] == chunk_size


def limits_on_a_gpu(free_gigabytes, max_context=None, cache_tokens=None):
    setup = make_setup(FLASH, 8, "bfloat16", True, Backend("pallas", H100))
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


@pytest.mark.parametrize(("config", "tokens"), [(FLASH, 16), (PRO, 4096)], ids=["flash", "pro"])
def test_the_real_step_lowers_for_eight_h100s(config, tokens):
    """The backend is strict, so any op that would run on XLA raises."""
    triton_launch = pytest.importorskip("pallas_kernels.triton_launch")
    config = dataclasses.replace(config, num_hidden_layers=4)
    setup = make_setup(config, 8, "bfloat16", True, Backend("pallas", H100))

    class Shapes(SeededWeights):
        def array(self, stack, layer):
            return jnp.zeros(stack.layer_shape) if stack.kind == "embedding" else np.zeros(stack.layer_shape, np.int8)

    source = Shapes(config.n_routed_experts, setup.dtype)
    model = Model(setup, jax.eval_shape(lambda: assemble(stacks(config), source, setup.mesh, setup.dtype)))
    rows = min(tokens, 128)
    words = jax.ShapeDtypeStruct((8 * (tokens * programs.TOKEN_WORDS + rows * programs.ROW_WORDS),), jnp.int32)

    def on_device(model, words):
        state = programs.State.zeros(setup, Capacity(128, 8192, 512, 2**20), 4096)
        return programs.step(model, state, words, tokens=tokens)[1]

    def without_the_plugin(kernel, args, out, *_):  # Triton's kernels are compiled in their own tests
        written = [a.array for a in args if isinstance(a, triton_launch.InPlace)]
        operands = [getattr(a, "array", a) for a in args if hasattr(getattr(a, "array", a), "shape")]
        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (*out, *written)]
        return tuple(jax.ffi.ffi_call(kernel.__name__, shapes)(*operands))

    specs = {"in_specs": (weight_specs(model), BY_REQUEST), "out_specs": PartitionSpec("expert"), "check_vma": False}
    jax.clear_caches()
    with mock.patch.object(triton_launch, "_call", without_the_plugin):
        traced = jax.jit(jax.shard_map(on_device, mesh=setup.mesh, **specs)).trace(model, words)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    assert "mosaic_gpu" in text and "all_to_all" in text and "stablehlo.dot_general" not in text
    assert "stablehlo.sort" not in text and "top_k" not in text.replace("indexer_top_k", "")
