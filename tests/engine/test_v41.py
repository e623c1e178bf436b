"""The engine on DeepSeek-V4.1: whatever the schedule, the logits are the reference program's."""

import functools

import numpy as np
import pytest

import dsv4jax
from dsv4jax.engine.runner.sizing import plan_limits
from tests.engine.test_speculation import Rigged, compare, run
from tests.golden.case import relative_errors
from tests.support.recorder import Recorder

pytestmark = pytest.mark.xdist_group("v41")
extra = functools.partial(pytest.param, marks=pytest.mark.extra)

CHUNK = 48
POISON_TOKEN = 255  # what `poison` leaves among the cached token ids


@pytest.fixture(scope="module")
def case(golden):
    return golden("v41-tiny")


@pytest.fixture(scope="module", params=[(1, "host"), extra(("2x2", "devices")), extra((4, "host"))], ids=str)
def runner(request, case):
    """It has one bucket, so that its step compiles once."""
    mesh, tables = request.param
    model = dsv4jax.load(case.folder, mesh, "float32", False, "xla", weight_format="dense", engram_tables=tables)
    runner = Rigged(model, plan_limits(model.setup, 3, 1024, CHUNK, 2048, 5, token_buckets=[CHUNK]))
    runner.proposer.buckets = runner.proposer.buckets[-1:]
    return runner


def recorder(runner, **limits):
    return Recorder(runner.executor.model, runner, padding_token=POISON_TOKEN, **limits)


def others(case, *lengths):
    return [np.random.default_rng(length).choice(case.tokens, length).tolist() for length in lengths]


@pytest.mark.parametrize(("chunk_size", "length"), [(1, 20), (47, 400), extra(1, 260), extra(2, 132), extra(3, 260)])
def test_any_chunk_size_gives_the_reference_logits(case, runner, chunk_size, length):
    """Odd chunks end inside a pair, and chunks under 4 tokens inside an n-gram."""
    _, (logits,) = recorder(runner, chunk_size=chunk_size).run([case.tokens[:length]])
    assert len(logits) == length and case.errors(logits, quantized=False).max() < 1e-4


def test_a_batch_and_a_prefix_hit_after_other_traffic(case, runner):
    engine = recorder(runner)
    prompts = [*others(case, 7), [*case.tokens[:256], 5], *others(case, 1, 2, 131), case.tokens[:35]]
    _, logits = engine.run(prompts, max_tokens=2)
    assert all(np.isfinite(x).all() for x in logits)
    assert case.errors(logits[1][:256], quantized=False).max() < 1e-4
    assert case.errors(logits[-1][:35], quantized=False).max() < 1e-4

    (result,), (logits,) = engine.run([case.tokens[:300]])
    assert result.cached_tokens == 256
    assert relative_errors(logits, case.stored["logits"][256:300]).max() < 1e-4


def test_the_drafts_are_the_references(case, runner):
    stored = case.stored
    for row in (0, len(stored["draft_positions"]) // 2):
        position = int(stored["draft_positions"][row])
        following, *expected = stored["draft_tokens"][row].tolist()
        prompt = case.tokens[: position + 1].tolist()
        run(runner, [prompt], True, max_tokens=8, temperature=0, logit_bias={following: 100})
        assert [runner.drafted[position, column] for column in range(5)] == expected


@pytest.mark.parametrize("wrong", [(126, 127, 130), extra((128, 129))])
def test_rejected_drafts_leave_no_trace_in_pairs_or_ngrams(case, runner, wrong):
    compare(
        runner, others(case, 124), wrong, max_tokens=12, temperature=0, logit_bias=dict.fromkeys(range(256, 320), -100)
    )


def test_preemption_changes_nothing(case, runner):
    prompts = others(case, *[250, 253] * runner.limits.dp_size)
    prompts = [[index, *prompt] for index, prompt in enumerate(prompts)]
    expected, _ = run(runner, prompts, False, max_tokens=12)
    results, stats = run(runner, prompts, True, pages=2, max_tokens=12)
    assert stats.preemptions_total > 0
    for result, reference in zip(results, expected, strict=True):
        assert result.token_ids == reference.token_ids
        np.testing.assert_allclose(result.logprobs, reference.logprobs, atol=1e-3)


def test_other_tables_in_host_memory_are_refused_as_new_weights(case, runner):
    served = runner.executor.model
    if not served.host_tables:
        pytest.skip("the tables are on the devices")
    runner.executor.weights.check_fits(served)
    table = served.engram.tables["1"]
    table.set_value(type(table.get_value())(table.get_value().rows))
    with pytest.raises(ValueError, match="tables in host memory cannot be replaced"):
        runner.executor.weights.check_fits(served)
