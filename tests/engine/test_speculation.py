"""Drafting on a real model never changes the answer."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import chex
import jax
import llguidance
import numpy as np
import pytest
from tokenizers import Tokenizer

import dsv4jax
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.engine.scheduler.draft_length import DraftLength
from tests.golden import case, make_checkpoint
from tests.golden.case import NARROW
from tests.support.recorder import poison

pytestmark = pytest.mark.xdist_group("speculation")

DRAFTS = {"tiny-fp8": 3, "tiny-dspark": 5}
both = pytest.mark.parametrize("name", DRAFTS)
TOKENIZER = Tokenizer.from_file(str(Path(dsv4jax.__file__).parent / "nano" / "tokenizer.json"))


class Rigged(DeviceRunner):
    """Random weights draft wrongly, so this swaps in the `answers` of a seed, but for the positions in `wrong`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.answers, self.wrong, self.seeds, self.drafted, self.launched = None, (), {}, {}, set()
        self.transport.run = self.run_program

    def launch(self, admissions, spans):
        self.seeds |= {(a.dp_rank, a.slot): a.seed for a in admissions}
        self.spans = spans
        return super().launch(admissions, spans)

    def run_program(self, key, packed=None):
        outputs = self.executor.run(key, packed)
        self.launched.add(key)
        if key[0] == "draft":
            first = int(self.executor.programs[key].layout.unpack(packed).drafted[0, 0])
            self.rig(range(first, first + key[2] * self.executor.model.drafter.tokens_per_pass))
        return outputs

    def rig(self, columns):
        drafts, shape = self.executor.state.drafts, (self.limits.dp_size, self.limits.slots, -1)
        tokens, positions = (np.array(x).reshape(shape) for x in (drafts.tokens, drafts.positions))
        for span in self.spans:
            if span.draft_depth and span.draft_depth - 1 in columns:
                slot, column = (span.dp_rank, span.slot), span.draft_depth - 1
                last = int(positions[slot][0])
                position = last + 2 + column
                self.drafted[last, column] = tokens[slot][column]
                if self.answers:
                    tokens[slot][column] = (self.answers[self.seeds[slot]][position] + (position in self.wrong)) % 256
        tokens = jax.device_put(tokens.reshape(drafts.tokens.shape), drafts.tokens.sharding)
        self.executor.state = self.executor.state._replace(drafts=drafts._replace(tokens=tokens))


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    @functools.cache
    def make(name):
        mesh = "1x2" if name == "tiny-dspark" else 1
        recipe, folder = json.loads((case.HERE / f"{name}.json").read_text()), tmp_path_factory.mktemp(name)
        make_checkpoint.write(recipe | {"config": recipe["config"] | NARROW}, folder)
        model = dsv4jax.load(folder, mesh, "float32", False, "xla", weight_format="dense")
        limits = dataclasses.replace(plan_limits(model.setup, 3, 768, 24, 2048, DRAFTS[name]), record_selections=True)
        runner = Rigged(model, limits, record_experts=True)
        runner.buckets, runner.proposer.buckets = [24], runner.proposer.buckets[-1:]
        return runner

    return make


def run(runner, prompts, drafting, answers=None, wrong=(), pages=None, **options):
    """Starts from a cache full of NaN. Returns the results and the engine's statistics."""
    state, limits = runner.executor.state, runner.limits
    everything = [np.ones((limits.dp_size, n), bool) for n in (limits.pages, limits.window_blocks, limits.slots)]
    spoilt = state._replace(
        cache=poison(runner.executor.model.config, state.cache, *everything),
        drafts=state.drafts._replace(window=jax.tree.map(lambda x: x * np.nan, state.drafts.window)),
    )
    runner.executor.state = jax.device_put(spoilt, jax.tree.map(lambda x: x.sharding, state))
    runner.answers, runner.wrong, runner.drafted, runner.launched = answers, wrong, {}, set()
    length = DraftLength(limits.draft_tokens, lambda *_: 1.0) if drafting else None
    runner.limits = dataclasses.replace(limits, pages=pages or limits.pages)
    tokenizer = TOKENIZER if "grammar" in options else None
    engine = EngineCore(runner, tokenizer=tokenizer, eos_token_id=1, step_timeout_s=900, draft_length=length)
    runner.limits = limits
    params = [
        dsv4jax.SamplingParams(**{"seed": i, "ignore_eos": True, "logprobs": 0} | options) for i in range(len(prompts))
    ]
    results = engine.generate(prompts, params)
    assert np.isfinite(np.asarray(runner.executor.state.drafts.features)).all(), (
        "the drafter read a row that nothing wrote"
    )
    return results, engine.stats()


def compare(runner, prompts, wrong, pages=None, **options):
    plain, _ = run(runner, prompts, False, **options)
    answers = [[*prompt, *result.token_ids, *[0] * 16] for prompt, result in zip(prompts, plain, strict=True)]
    results, stats = run(runner, prompts, True, answers, wrong, pages, **options)
    for result, expected in zip(results, plain, strict=True):
        assert (result.token_ids, result.finish_reason) == (expected.token_ids, expected.finish_reason)
        np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-3)
        assert [list(top) for top in result.top_logprobs] == [list(top) for top in expected.top_logprobs]
        np.testing.assert_array_equal(result.experts, expected.experts)
        if runner.limits.record_selections:
            np.testing.assert_array_equal(np.sort(result.selections), np.sort(expected.selections))
    assert ("read_drafts" in runner.launched) == ("grammar" in options)
    assert 0 < stats.accepted_tokens_total < stats.draft_tokens_total and stats.pages_held == 0
    return results, stats


def call_model(runner, sequences):
    """Calls the model on the sequences, packed into one row. The row is padded, so that the calls share a program."""
    tokens, lengths = np.concatenate(sequences), [len(sequence) for sequence in sequences]
    row = np.pad(tokens, (0, 384 - len(tokens)))
    out = runner.executor.model([row], [lengths + [0] * (48 - len(lengths))], return_drafts=True, return_experts=True)
    return jax.tree.map(lambda x: np.asarray(x)[0, : len(tokens)], out)


def prompts_of(*lengths):
    return [np.random.default_rng(length).integers(256, size=length).tolist() for length in lengths]


@pytest.mark.parametrize(("name", "edge"), [("tiny-fp8", 128), ("tiny-fp8", 256), ("tiny-dspark", 128)])
@pytest.mark.parametrize("wrong", [(-2, -1), (0, 1)], ids=["before", "after"])
def test_rejections_across_groups_blocks_and_pages(runners, name, edge, wrong):
    """Position 128 starts a group of 4, a group of 128 and a window block, and fills the window; 256 starts a page."""
    compare(runners(name), prompts_of(edge - 4), [edge + offset for offset in wrong], max_tokens=12, temperature=0)


@both
def test_sampling_with_penalties_and_logprobs(runners, name):
    options = {
        "temperature": 0.7,
        "top_k": 4,
        "top_p": 0.9,
        "frequency_penalty": -0.5,
        "logit_bias": {3: 6, 4: 6},
        "repetition_penalty": 1.3,
    }
    results, _ = compare(runners(name), prompts_of(3, 9, 20), (10, 15, 16, 27), max_tokens=24, logprobs=2, **options)
    assert all(len(set(result.token_ids)) < 16 for result in results)  # so the penalties saw repeats within a round


@both
def test_a_grammar_constrains_the_rows_of_draft_tokens_too(runners, name):
    """What may come next changes with every token, so a mask on the wrong row would show."""
    pattern = "([a-m][0-9][N-Z]){6}"
    options = {"max_tokens": 24, "grammar": llguidance.LLMatcher.grammar_from_regex(pattern)}
    results, stats = compare(runners(name), prompts_of(3, 9), (8, 14, 15), **options)
    assert all(re.fullmatch(pattern, result.text) and result.finish_reason == "stop" for result in results)
    assert stats.accepted_tokens_total >= 18


def test_min_tokens_holds_back_a_stop_on_the_rows_of_draft_tokens(runners):
    options = {"max_tokens": 24, "min_tokens": 11, "stop_token_ids": [9], "logit_bias": {9: 100}}
    results, _ = compare(runners("tiny-fp8"), prompts_of(3, 9), (12,), **options)
    assert [(len(result.token_ids), result.token_ids.index(9)) for result in results] == [(12, 11)] * 2


def test_a_prefix_hit_on_pages_that_drafts_filled(runners):
    runner, (prompt,) = runners("tiny-fp8"), prompts_of(250)
    (first,), _ = run(runner, [prompt], False, max_tokens=24)
    whole = [*prompt, *first.token_ids, *[0] * 8]
    runner.answers, runner.wrong = [whole], (254, 256, 265)
    engine = EngineCore(runner, tokenizer=None, eos_token_id=1, draft_length=DraftLength(3, lambda *_: 1.0))
    for length in (250, 260):
        params = dsv4jax.SamplingParams(274 - length, seed=0, ignore_eos=True, logprobs=0)
        (result,) = engine.generate([whole[:length]], params)
    assert result.cached_tokens == 256 and result.token_ids == first.token_ids[10:]
    np.testing.assert_allclose(result.logprobs, first.logprobs[10:], atol=1e-3)
    np.testing.assert_array_equal(result.experts, first.experts)


def test_preemption_and_a_stop_token_amid_a_round(runners):
    runner, prompts = runners("tiny-fp8"), prompts_of(243, 244, 245)
    results, stats = compare(runner, prompts, (255, 257), pages=3, max_tokens=20)
    assert stats.preemptions_total > 0
    (stopped,), _ = compare(runner, prompts[:1], (245,), max_tokens=20, stop_token_ids=[results[0].token_ids[8]])
    assert stopped.finish_reason == "stop" and len(stopped.token_ids) <= 9


@pytest.mark.parametrize("name", ["tiny-fp8", pytest.param("tiny-dspark", marks=pytest.mark.extra)])
def test_the_engines_draft_tokens_are_the_drafters_and_its_experts_the_models(runners, name):
    """`model(tokens)`, which the golden cases check, drafts from a cache of its own."""
    runner, prompt = runners(name), prompts_of(123)[0]
    (plain,), _ = run(runner, [prompt], False, max_tokens=24, temperature=0)
    run(runner, [prompt], True, [[*prompt, *plain.token_ids, *[0] * 8]], (127, 133), max_tokens=24, temperature=0)
    out = call_model(runner, [prompt + plain.token_ids])
    np.testing.assert_array_equal(plain.experts, out.experts[:-1])
    expected = out.draft_logits.argmax(-1)
    checked = [token == expected[index] for index, token in runner.drafted.items() if index[1] < expected.shape[1]]
    assert len(checked) >= 5 and all(checked)


def test_one_program_drafts_as_its_passes_do_one_by_one(runners, monkeypatch):
    runner, prompts = runners("tiny-fp8"), prompts_of(9)
    run(runner, prompts, True, max_tokens=10, temperature=0.8)
    together = runner.drafted
    monkeypatch.setattr(runner.proposer, "full_passes", 1)
    run(runner, prompts, True, max_tokens=10, temperature=0.8)
    assert together == runner.drafted and {depth for _, depth in together} == {0, 1, 2}


def test_sampling_keeps_the_distribution(runners):
    """The draft token is always token 1. Accepting it too readily, or too rarely, would show in the counts."""
    runner, bias = runners("tiny-fp8"), dict.fromkeys(range(4), 100.0)  # leaves four tokens to count
    results, stats = run(runner, [[7]] * 48, True, [[1] * 20] * 48, max_tokens=8, temperature=4.0, logit_bias=bias)
    assert 20 < stats.accepted_tokens_total < stats.draft_tokens_total / 2
    sequences = np.array([[7, *result.token_ids] for result in results])
    chances = np.asarray(jax.nn.softmax(call_model(runner, sequences[:, :-1]).logits[:, :4] / 4.0))
    counts = np.bincount(sequences[:, 1:].ravel(), minlength=4)
    assert (np.abs(counts - chances.sum(0)) < 3.5 * np.sqrt((chances * (1 - chances)).sum(0))).all()


def test_warm_up_after_requests_changes_nothing_that_they_left(runners, monkeypatch):
    runner = runners("tiny-fp8")
    run(runner, prompts_of(9, 5), True, max_tokens=6, presence_penalty=1.0)
    assert {key[0] for key in runner.launched} >= {"draft", "step", "resample", "commit"}
    used = {key: program for key, program in runner.executor.programs.items() if key in runner.launched}
    monkeypatch.setattr(runner.executor, "programs", used)  # the others would have to be compiled
    before = jax.tree.map(np.array, runner.executor.state._replace(hidden=None))
    runner.warm_up(progress=False, cache_dir=None)
    chex.assert_trees_all_equal(runner.executor.state._replace(hidden=None), before)
