"""The engine as a whole: its sizes and its compilations."""

import collections
import functools
import logging
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import dsv4jax
from dsv4jax.checkpoint.load import make_context
from dsv4jax.config import FLASH
from dsv4jax.engine.buckets import token_buckets
from dsv4jax.engine.runner import compile_cache, sizing
from dsv4jax.engine.runner.compiler import Compiler
from dsv4jax.engine.runner.lowering import lower_step
from dsv4jax.engine.runner.programs import empty_state
from dsv4jax.engine.runner.runner import GPU_WARM_UP_RUNS
from dsv4jax.engine.runner.xla_options import compile_options
from pallas_kernels.backend import H100, Backend

pytestmark = pytest.mark.xdist_group("programs")


@pytest.fixture(scope="module")
def model():
    small = {"num_hidden_layers": 1, "compress_ratios": [0], "hidden_size": 128, "o_groups": 1, "n_routed_experts": 8}
    return dsv4jax.load(mesh=2, random_weights=True, config_overrides=small, drafter=True)


@pytest.fixture(scope="module")
def make_engine(model):
    return functools.partial(dsv4jax.Engine, model, 16, 64, 8)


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
    return [
        x.addressable_data(0).unsafe_buffer_pointer() for x in engine._runner.executor.intermediates.arrays.values()
    ]


def test_nothing_compiles_after_warm_up_or_on_a_second_start(make_engine, tmp_path, caplog):
    greedy = ["Hello"], dsv4jax.SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    first = make_engine()
    first.warm_up(cache_dir=tmp_path)
    addresses = output_addresses(first)
    with jax.no_tracing(), mock.patch.object(Compiler, "trace", side_effect=AssertionError("compiled")):
        assert all(result.finish_reason in ("stop", "length") for result in first.generate(*mixed_requests(100)))
    assert addresses and output_addresses(first) == addresses  # or a GPU would record its graphs again in every step

    (damaged,) = tmp_path.rglob("set_tables.pickle")
    damaged.write_bytes(damaged.read_bytes()[:100])
    second = make_engine()
    with mock.patch.object(Compiler, "trace", autospec=True, side_effect=Compiler.trace) as trace:
        second.warm_up(cache_dir=tmp_path)
    assert [call.args[1] for call in trace.call_args_list] == ["set_tables"] and "Compiling again" in caplog.text
    third = make_engine()  # JAX's own cache could have supplied `set_tables`, in a form that cannot be saved again
    third.warm_up(cache_dir=tmp_path)
    assert third.generate(*greedy) == second.generate(*greedy) == first.generate(*greedy)
    assert jax.config.jax_enable_compilation_cache


def test_warm_up_for_a_gpu_runs_every_program_three_times(make_engine):
    runner = make_engine(draft_tokens=2)._runner
    runner.warm_up_runs = GPU_WARM_UP_RUNS
    with mock.patch.object(runner, "transport"), mock.patch.object(runner.executor, "run", return_value=None) as run:
        runner.warm_up(progress=False, cache_dir=None)
    runs = collections.Counter(call.args[0] for call in run.call_args_list)
    assert set(runs.values()) == {3} and runs.keys() == {
        *[("step", 8), ("resample", 8), ("commit", 8), ("draft", 8, 1), ("draft", 8, 2)],
        *["read_drafts", "score", "set_tables", "set_penalties"],
    }


def test_a_compilation_on_first_use_is_logged_and_shown_to_the_watchdog(make_engine, caplog):
    runner, seen, compile_ = make_engine()._runner, [], jax.stages.Lowered.compile

    def watched(*args):
        seen.append(runner.compiling)
        return compile_(*args)

    with mock.patch.object(jax.stages.Lowered, "compile", watched), caplog.at_level(logging.INFO, "dsv4jax"):
        for _ in range(2):
            runner.transport.run("set_tables", runner.executor.programs["set_tables"].padding)
    assert seen == [True] and not runner.compiling and "Compiling set_tables on its first use" in caplog.text


def test_a_step_lowers_from_shapes_alone_as_the_engine_lowers_it(model, make_engine):
    runner = make_engine()._runner
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)
    with jax.no_execution():
        lowered = lower_step(shapes, runner.limits, 8)
    own = runner.executor.compiler.trace(("step", 8)).lower()
    # The signatures spell a split over a mesh axis of length 1 differently.
    bodies = [program.as_text().partition("sdy.manual_computation")[2] for program in (lowered, own)]
    assert "all_to_all" in bodies[0] and bodies[0] == bodies[1]


def test_the_compile_cache_is_voided_by_traced_code_alone(model, tmp_path):
    for package in ("dsv4jax", "pallas_kernels"):
        skipped = shutil.ignore_patterns("nano", "__pycache__")
        shutil.copytree(Path(dsv4jax.__file__).parents[1] / package, tmp_path / package, ignore=skipped)

    def voided_by(name):
        before = compile_cache.cache_key(model.setup.mesh, "", tmp_path)
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\n")
        return compile_cache.cache_key(model.setup.mesh, "", tmp_path) != before

    host = ["serve.py", "server/http.py", "engine/core.py", "engine/scheduler/scheduler.py", "plan/__main__.py"]
    traced = ["engine/device/sampler.py", "model/moe.py", "../pallas_kernels/gemm/hopper.py"]
    traced += ["../pallas_kernels/tuning.json"]
    assert [name for name in host + traced if voided_by(f"dsv4jax/{name}")] == traced


def test_the_compile_cache_is_voided_by_settings_flags_and_compilers(model, make_engine, monkeypatch):
    def key(**options):
        return compile_cache.cache_key(model.setup.mesh, make_engine(**options)._runner.executor.description())

    assert set(compile_cache.JAX_OPTIONS) <= jax.config.values.keys()
    keys = [key(), key(graph_collectives=False), key(record_experts=True), key(cache_tokens=256)]
    assert key(max_queue=5, prefix_cache=False) == keys[0]
    keys.append(compile_cache.cache_key(model.setup.mesh, ""))
    with jax.default_matmul_precision("bfloat16"):
        keys.append(compile_cache.cache_key(model.setup.mesh, ""))
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    keys.append(compile_cache.cache_key(model.setup.mesh, ""))
    gpus = [mock.Mock(platform="gpu")]
    for ptxas in ("12.8", "13.0"):
        monkeypatch.setattr(compile_cache.toolchain, "fingerprint", {"ptxas": ptxas}.copy)
        keys.append(compile_cache.cache_key(mock.Mock(devices=mock.Mock(flat=gpus), local_devices=gpus), ""))
    assert len(set(keys)) == len(keys)


def test_collectives_can_be_kept_out_of_cuda_graphs():
    on, off = compile_options(True), compile_options(False)
    assert on.pop(name := "xla_gpu_enable_command_buffer") == off.pop(name) + ",COLLECTIVES" and on == off
    assert "COLLECTIVES" not in compile_options(False, one_graph=True)[name]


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
    state = jax.eval_shape(lambda: empty_state(setup, limits))
    used = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    scratch = sizing.scratch_bytes(setup, limits.slots, limits.chunk_size, limits.max_context)
    assert 48e9 < used + scratch + sizing.HEAP_MARGIN < 50e9
    assert limits.max_context == 2**20


def test_an_allocator_that_may_grow_over_the_whole_gpu_leaves_room(monkeypatch):
    gpus = [mock.Mock(platform="gpu", memory_stats={"bytes_limit": 1000, "bytes_in_use": 200}.copy)]
    mesh = mock.Mock(devices=mock.Mock(flat=gpus), local_devices=gpus, is_multi_process=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    for name in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    assert sizing._free_gpu_bytes(mesh) == 720
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert sizing._free_gpu_bytes(mesh) == 800
    gpus[0].memory_stats = lambda: None
    with pytest.raises(ValueError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        sizing._free_gpu_bytes(mesh)


def test_a_small_gpu_gets_a_shorter_context_or_a_reason():
    assert 0 < (limits := limits_on_a_gpu(9)[1]).max_context == limits.pages * 256 < 2**20
    with pytest.raises(ValueError, match=r"max_context 1048576 exceeds the \d+ tokens"):
        limits_on_a_gpu(9, max_context=2**20)
    with pytest.raises(ValueError, match=r"5\.0 GB free and needs"):
        limits_on_a_gpu(5)
    with pytest.raises(ValueError, match="cache_tokens must be a positive integer, not 0"):
        limits_on_a_gpu(50, cache_tokens=0)


def test_chosen_buckets_replace_the_defaults_or_are_refused():
    setup = make_context(FLASH, 8, "bfloat16", True, Backend("pallas", H100))
    plan = functools.partial(sizing.plan_limits, setup, None, None, 512, None, free_bytes=50 * 10**9)
    assert token_buckets(512, True, plan(token_buckets=[512, 24, 3, 24]).token_buckets) == [3, 24, 512]
    for wrong in (0, 513, "8"):
        with pytest.raises(ValueError, match=f"from 1 to the chunk size, 512, not {wrong!r}"):
            plan(token_buckets=[wrong])
