"""The checks of a node must pass what is right, and fail what is not."""

import dataclasses
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from dsv4jax import Result, load
from dsv4jax.check import answers, exchange, forms, kernels, programs
from dsv4jax.config import FLASH
from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.parallel.dispatch import DISPATCHERS
from dsv4jax.parallel.mesh import TENSOR, make_mesh
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend, resolve
from tests.support import in_process
from tests.support.small import SMALL_NANO


def passed(outcomes):
    return [outcome.passed for outcome in outcomes]


def exchange_outcomes(mesh, graph_collectives=True, timeout_s=3600, on_fatal=pytest.fail):
    return exchange.ExchangeCheck(make_mesh(mesh, FLASH), graph_collectives, timeout_s, on_fatal).outcomes()


def test_the_command_passes_sound_collectives_and_skips_what_it_cannot_check(capsys):
    assert in_process.run("dsv4jax.check", "--mesh=2x2", "--only=kernels", "--only=exchange") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == [
        "skipped Kernels",
        "ok      All-to-all of 16 tokens",
        "ok      All-to-all of 64 tokens",
        "ok      All-reduce and all-gather",
        "ok      Form all_gather, 16 tokens",
        "ok      Form all_gather, 64 tokens",
    ]
    assert passed(exchange_outcomes(1)) == [None]


def test_the_command_asks_the_model_and_exits_with_2_for_a_wrong_answer(capsys):
    replies = [Result(text=text) for text in ("It is 734.", "41", "Pink.")]
    engine = mock.Mock(**{"generate.return_value": replies})
    with in_process.imported("dsv4jax.check") as check:
        check.engine_flags.engine_from_flags = lambda: engine
        assert in_process.call(check, "--only=answers") == 2
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok", "FAILED", "ok"]
    engine.close.assert_called_once()


def test_a_real_model_is_asked_for_facts_too():
    replies = [Result(text=text) for text in ("It is 734.", "41", "Paris", "Iron.", "gold")]
    engine = types.SimpleNamespace(tokenizer=object(), generate=lambda *_: replies)
    assert passed(answers.check(engine, 100, knows_facts=True)) == [True, False, True, True, False]


def test_buffers_that_stay_at_home_fail():
    with mock.patch.object(Topology, "all_to_all", lambda _, buffers: buffers):
        outcome = next(exchange_outcomes(2, graph_collectives=False))
    assert outcome.passed is False and "5 of 5 runs failed" in outcome.detail
    assert "--nograph_collectives" not in outcome.detail


def test_a_form_that_loses_outputs_fails_and_the_others_are_compared(capsys):
    with (
        mock.patch.object(forms, "FLASH", dataclasses.replace(FLASH, hidden_size=128)),
        mock.patch.object(Topology, "reduce_scatter", lambda _, parts: parts[0]),
    ):
        assert in_process.run("dsv4jax.check", "--mesh=2", "--only=forms") == 2
    *lines, pulled, advice = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == [
        f"{'FAILED' if form == 'ring' else 'ok':8}Form {form}, {tokens} tokens"
        for form in DISPATCHERS
        if form != "pulled"
        for tokens in (16, 64)
    ]
    assert pulled.startswith("skipped Form pulled: the pulled exchange needs the pallas backend")
    assert "--exchange all_gather" in advice and "ring" not in advice


@pytest.mark.extra
def test_the_exchange_check_covers_the_form_that_will_serve(capsys):
    assert in_process.run("dsv4jax.check", "--mesh=2x2", "--only=exchange", "--exchange=ring") == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("ok      Form ring, 64 tokens")


def test_the_form_to_use_is_the_quickest_over_decode_and_prefill_together():
    times = {"a": forms.FormTimes(1, 100), "b": forms.FormTimes(2, 34), "c": forms.FormTimes(6, 4)}
    assert forms.recommend(times).detail == "--exchange b; a takes 1.35x its time; c takes 2.00x its time"


def test_a_collective_that_replays_stale_values_fails_and_names_the_switch():
    """One device's all-reduce is right in the first run, and gives that run's results ever after."""
    results = []

    def replay(total):
        results.append(np.array(total))
        return results[(len(results) - 1) % exchange._LAYERS]

    def all_reduce(_, part):
        total = lax.psum(part, TENSOR)
        return lax.cond(lax.axis_index(TENSOR) == 1, lambda x: jax.pure_callback(replay, x, x), lambda x: x, total)

    with mock.patch.object(Topology, "all_reduce", all_reduce):
        (outcome,) = exchange_outcomes("1x2")
    assert outcome.passed is False and "4 of 5 runs failed" in outcome.detail and "in run 2" in outcome.detail
    assert "--nograph_collectives" in outcome.detail


def test_a_collective_that_hangs_or_raises_is_fatal():
    reported = []
    released = threading.Event()

    def on_fatal(outcome):
        reported.append(outcome)
        released.set()

    def hang_and_then_raise(_):
        released.wait()
        raise jax.errors.JaxRuntimeError("NCCL failed")

    with (
        mock.patch.object(exchange, "compile_program", return_value=hang_and_then_raise),
        pytest.raises(jax.errors.JaxRuntimeError),
    ):
        next(exchange_outcomes(2, timeout_s=0.01, on_fatal=on_fatal))
    hang, error = reported
    assert "has not ended after 0.01 s" in hang.detail and "NCCL failed" in error.detail
    assert all(outcome.passed is False and "--nograph_collectives" in outcome.detail for outcome in reported)


@pytest.mark.parametrize("graph_collectives", [True, False])
@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_programs_get_the_engines_options_on_gpus_only(platform, graph_collectives):
    mesh = types.SimpleNamespace(devices=np.array([types.SimpleNamespace(platform=platform)]))
    with mock.patch.object(jax.stages.Lowered, "compile") as compile:
        programs.compile_program("a test", jnp.negative, [1.0], mesh=mesh, graph_collectives=graph_collectives)
    compile.assert_called_once_with(compile_options(graph_collectives) if platform == "gpu" else None)
    with mock.patch.object(jax.stages.Lowered, "compile") as compile:
        programs.compile_program("a test", jnp.negative, [1.0], mesh=mesh, one_graph=True)
    compile.assert_called_once_with(compile_options(True, one_graph=True) if platform == "gpu" else None)


@pytest.mark.parametrize(("fault", "ending"), [(1, "; on devices 0, 1, 2"), (1.01, "device 2"), (np.nan, "device 2")])
def test_a_kernel_that_is_wrong_on_one_device_is_found_there(fault, ending):
    def op(x, *, backend):
        return x if backend == "xla" else x * jnp.where(lax.axis_index(kernels.REPLICA) == 2, fault, 1)

    mesh = kernels.replica_mesh(jax.devices("cpu")[:3])
    outcome = kernels.compare_op("Op", op, [np.ones((4, 8), np.float32)], backend=Backend("triton"), mesh=mesh)
    assert outcome.passed == (fault == 1) and outcome.detail.endswith(ending)


def test_whole_layers_that_are_wrong_on_one_device_are_found_there():
    overrides = SMALL_NANO | {"compress_ratios": [0, 0]}
    reference = load("nano", backend="xla", random_weights=True, config_overrides=overrides)
    sound, faulty = devices = jax.devices("cpu")[:2]
    mesh = kernels.replica_mesh(devices)
    embedding = np.asarray(reference.embed[...])
    copies = [jax.device_put(embedding, sound), jax.device_put(-embedding, faulty)]
    model = nnx.clone(reference)
    model.embed = nnx.Param(
        jax.make_array_from_single_device_arrays(embedding.shape, jax.NamedSharding(mesh, jax.P()), copies)
    )
    outcome = kernels.compare_models("Layers", model, reference, mesh=mesh)
    assert outcome.passed is False and outcome.detail.endswith("wrong on device 1")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["pallas", "triton"])
@pytest.mark.parametrize("v41", [False, True], ids=["v4", "v41"])
def test_the_kernels(backend, v41):
    gpu = resolve(backend).gpu
    assert passed(kernels.check(resolve(backend), v41=v41)) == [True] * (6 + 2 * gpu.has_fp8 + gpu.has_fp4)
