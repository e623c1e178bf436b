"""Prompts that are split over the ranks, on a real model: the answers are those of one rank."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4jax
from dsv4jax.engine.contract import Copy, Holder
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.runner.programs import copy_programs
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.engine.runner.transfers import copy_inputs
from dsv4jax.engine.scheduler.draft_length import DraftLength
from tests.golden import case as golden_case
from tests.golden import make_checkpoint
from tests.golden.case import NARROW, relative_errors
from tests.support.recorder import Recorder
from tests.support.small import SMALL_NANO

pytestmark = [pytest.mark.xdist_group("context parallel"), pytest.mark.usefixtures("optimised")]

CHUNK = 132  # a window block, and room for decodes


def make_runner(model, record_experts=False, draft_tokens=0):
    """It runs every step, decodes too, in the one context-parallel program."""
    dp_size = model.setup.topology.dp_size
    limits = plan_limits(model.setup, 2 * dp_size, 1024, CHUNK, 1536, draft_tokens, context_parallel=True)
    runner = DeviceRunner(model, limits, record_experts=record_experts)
    runner.buckets = [0]
    return runner


@pytest.fixture(scope="module")
def recorders(golden):
    @functools.cache
    def runner(mesh):
        model = dsv4jax.load(golden("tiny").folder, mesh, "float32", False, "xla", drafter=False, weight_format="dense")
        return model, make_runner(model)

    return lambda mesh, **limits: Recorder(*runner(mesh), **limits)


def others(case, *lengths):
    return [np.random.default_rng(length).choice(case.tokens, length) for length in lengths]


@pytest.mark.extra
@pytest.mark.parametrize(("mesh", "tables"), [(4, "host"), ("2x2", "devices")])
def test_v41_has_the_reference_logits_cold_and_after_a_prefix_hit(golden, mesh, tables):
    case = golden("v41-tiny")
    options = {"drafter": False, "weight_format": "dense", "engram_tables": tables}
    model = dsv4jax.load(case.folder, mesh, "float32", False, "xla", **options)
    recorder = Recorder(model, make_runner(model))
    for cached in (0, 256):
        recorder.slices = 0
        (result,), (logits,) = recorder.run([case.tokens])
        assert result.cached_tokens == cached and recorder.slices
        assert relative_errors(logits, case.stored["logits"][cached:]).max() < 1e-4


@pytest.mark.parametrize("mesh", ["8x1", pytest.param("2x4", marks=pytest.mark.extra)])
def test_a_split_prompt_has_the_reference_logits_beside_other_requests(golden, recorders, mesh):
    case, recorder = golden("tiny"), recorders(mesh)
    results, logits = recorder.run([*others(case, 3), case.tokens], max_tokens=2, prompt_logprobs=0)
    assert recorder.slices >= 2 and recorder.engine.stats().pages_held == 0
    assert all(np.isfinite(x).all() for x in logits) and case.errors(logits[1][:520], quantized=False).max() < 1e-4
    expected = np.asarray(jax.nn.log_softmax(case.stored["logits"]))[np.arange(519), case.tokens[1:]]
    np.testing.assert_allclose(results[1].prompt_logprobs, expected, atol=1e-3)


@pytest.mark.extra  # the test of drafting resumes split prompts too
@pytest.mark.parametrize("mesh", ["8x1", "2x4"])
def test_a_split_prompt_fills_the_prefix_cache_and_resumes_from_it(golden, recorders, mesh):
    """A helping rank computed the first page's last window block, and the second prompt is split after that page."""
    case, recorder = golden("tiny"), recorders(mesh)
    recorder.run([[*case.tokens[:300], *others(case, 100)[0]]])
    recorder.slices = 0
    (result,), (logits,) = recorder.run([case.tokens])
    assert result.cached_tokens == 256 and recorder.slices
    assert relative_errors(logits, case.stored["logits"][256:]).max() < 1e-4


@pytest.mark.extra
def test_decoding_goes_on_from_a_last_slice_of_one_token(golden, recorders):
    case, recorder = golden("tiny"), recorders("8x1", chunk_size=128)
    _, (logits,) = recorder.run([case.tokens[:257]], max_tokens=2, logit_bias={int(case.tokens[257]): 100})
    assert recorder.slices == 2 and len(logits) == 258 and case.errors(logits, quantized=False).max() < 1e-4


def generate(runner, prompts, split):
    """Returns each prompt's result, with the drafts that followed it, from a drafter's pool that was full of NaN."""
    state = runner.executor.state
    spoilt = jax.tree.map(lambda x: jax.device_put(jnp.full_like(x, np.nan), x.sharding), state.drafts.window)
    runner.executor.state = state._replace(drafts=state.drafts._replace(window=spoilt))
    limits = runner.limits
    runner.limits = limits if split else dataclasses.replace(limits, context_parallel_buckets=())
    drafts = DraftLength(limits.draft_tokens, lambda *_: 1.0)
    engine = EngineCore(runner, tokenizer=None, eos_token_id=1, step_timeout_s=900, draft_length=drafts)
    runner.limits = limits

    launch, seen = runner.launch, []

    def watched_launch(admissions, spans):
        pending = launch(admissions, spans)
        state = runner.executor.state.drafts
        if spans[-1].draft_depth:
            row = spans[-1].dp_rank * (limits.slots + limits.guest_slots) + spans[-1].slot
            seen[-1]["drafts"].append(np.asarray(state.tokens)[row, : spans[-1].draft_depth].tolist())
        seen[-1]["slices"] += sum(span.owner is not None for span in spans)
        return pending

    runner.launch = watched_launch
    params = dsv4jax.SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
    for prompt in prompts:
        seen.append({"drafts": [], "slices": 0})
        (seen[-1]["result"],) = engine.generate([prompt], params)
    del runner.launch
    assert np.isfinite(np.asarray(runner.executor.state.drafts.features)).all()
    return seen


@pytest.mark.parametrize(
    ("name", "mesh"), [("tiny-fp8", "2x2"), pytest.param("tiny-dspark", 4, marks=pytest.mark.extra)]
)
def test_drafts_and_recorded_experts_are_those_of_an_unsplit_prompt(name, mesh, tmp_path):
    recipe = json.loads((golden_case.HERE / f"{name}.json").read_text())
    make_checkpoint.write(recipe | {"config": recipe["config"] | NARROW}, tmp_path)
    model = dsv4jax.load(tmp_path, mesh, "float32", False, "xla", weight_format="dense")
    runner = make_runner(model, record_experts=True, draft_tokens=model.config.dspark_block_size or 1)
    tokens = np.random.default_rng(0).integers(256, size=520).tolist()
    # The drafter's window reaches into a helping rank's slice, and the last two prompts hit the prefix cache.
    prompts = [tokens[:140], tokens[:400], tokens[:258], tokens]
    whole, split = (generate(runner, prompts, split) for split in (False, True))
    assert [bool(each["slices"]) for each in split] == [True, True, False, True]
    assert [each["result"].cached_tokens for each in split] == [0, 0, 256, 256]
    for expected, got in zip(whole, split, strict=True):
        assert got["drafts"] == expected["drafts"] != [] and not expected["slices"]
        assert got["result"].token_ids == expected["result"].token_ids
        np.testing.assert_allclose(got["result"].logprobs, expected["result"].logprobs, atol=1e-3)
        np.testing.assert_array_equal(got["result"].experts, expected["result"].experts)


@pytest.fixture(scope="module")
def model(recorders):
    return recorders("8x1").runner.executor.model


def test_the_engine_takes_both_options(model):
    engine = dsv4jax.Engine(model, 4, 512, 256, context_parallel=True, max_prefill_delay_ms=20)
    steps = [key for key in engine._runner.executor.programs if "step" in key[0]]
    assert steps == [("context_parallel_step", 256), ("step", 64), ("step", 8)]
    delay = engine._scheduler._sizer._delay
    assert delay.max_seconds == 0.02
    assert 0 < delay.predicted_seconds(128, 0) < delay.predicted_seconds(256, 0) < delay.predicted_seconds(256, 4096)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_parallel": True, "chunk_size": 127}, "context_parallel needs a chunk_size of at least 128, not 127"),
        ({"context_parallel": "no"}, "context_parallel must be True, False or None, not 'no'"),
        *(({"max_prefill_delay_ms": wrong}, "must be a number above 0") for wrong in (0, float("nan"), True, "5")),
    ],
)
def test_wrong_options_are_refused_by_name(model, options, message):
    with pytest.raises(ValueError, match=message):
        dsv4jax.Engine(model, **options)


def test_entries_that_span_two_window_blocks_are_refused(model):
    setup = dataclasses.replace(model.setup, config=model.config.override({"compress_ratios": [256] * 7}))
    with pytest.raises(ValueError, match="context_parallel needs compress_ratios of at most 128, not 256"):
        plan_limits(setup, None, None, None, None, context_parallel=True)


def test_a_long_copy_takes_several_launches(model):
    """Half pages 1 to 68 of a request go from rank 3 to rank 5."""
    limits = plan_limits(model.setup, None, None, None, None, context_parallel=True)
    program = copy_programs(model.setup, limits)["copy_pages"]
    source, target = Holder(3, 0, list(range(100, 135)), []), Holder(5, 9, list(range(70, 0, -2)), [])
    inputs = copy_inputs(program, [Copy(128, 69 * 128, source, [target])], "pages")
    first, second = (program.layout.unpack(packed) for packed in inputs)
    sources, targets, slots, positions = (np.concatenate(field, axis=1) for field in zip(first, second, strict=True))
    halves = np.arange(1, 69)
    assert sources[3, :68].tolist() == (200 + halves).tolist() and (sources >= 0).sum() == 68
    assert targets[5, :68].tolist() == (140 - halves // 2 * 4 + halves % 2).tolist() and (targets >= 0).sum() == 68
    assert set(slots[5, :68]) == {9} and positions[5, :68].tolist() == (128 * halves).tolist()


@pytest.mark.extra
def test_long_prompts_and_preemptions_give_the_answers_of_unsplit_prompts():
    overrides = SMALL_NANO | NARROW | {"compress_ratios": [4, 128], "max_position_embeddings": 10240}
    model = dsv4jax.load("nano", 4, "float32", False, "xla", random_weights=True, config_overrides=overrides)
    rng = np.random.default_rng(0)
    long = rng.integers(256, size=9600).tolist()
    crowd = [rng.integers(256, size=length).tolist() for length in (5118, 5119, 1400, 5117, 5116, 5119, 700, 5118)]
    params = dsv4jax.SamplingParams(max_tokens=14, temperature=0, ignore_eos=True, logprobs=0)
    results = []
    for split in (False, True):
        options = {"cache_tokens": 10240, "token_buckets": [4], "context_parallel": split}
        engine = dsv4jax.Engine(model, 8, 10240, 900, **options)
        results.append(
            [result for batch in ([long[:8800]], [long], crowd) for result in engine.generate(batch, params)]
        )
        stats = engine.stats()
        assert results[-1][1].cached_tokens == 8704 and stats.preemptions_total and not stats.pages_held
    for expected, got in zip(*results, strict=True):
        assert got.token_ids == expected.token_ids
        np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-3)
