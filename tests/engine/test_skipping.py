"""The scheduler's side of prefill skipping: no sample or draft ever depends on a position that skipped."""

import dataclasses
import random

import numpy as np
import pytest

from dsv4jax.config import FLASH, FLASH_41
from dsv4jax.engine.buckets import Bucket, choose_bucket
from dsv4jax.engine.contract import Span, Transfers
from tests.support.fake_runner import make_limits
from tests.support.rig import Rig, ids

REACH = 19 * 127


def skipping_rig(reach=REACH, **limits):
    """Each row of a window block records how many positions in a row, up to its own, have run the upper layers."""
    rig = Rig(dataclasses.replace(make_limits(**{"max_context": 8192, "chunk_size": 512} | limits), upper_reach=reach))
    limits = rig.runner.limits
    runs = np.zeros((limits.dp_size, limits.window_blocks, 128), int)
    write = rig.runner._write

    def write_runs(span, slot):
        write(span, slot)

        def row(position):
            return span.dp_rank, span.window_blocks[position // 128], position % 128

        for position in range(span.start, span.start + span.length):
            before = runs[row(position - 1)] if position else reach  # Nothing lies before the first position.
            runs[row(position)] = 0 if span.may_skip else before + 1
        if span.sample or len(span.targets):
            oldest = max((span.start if len(span.targets) else position) - limits.window + 1, 0)
            assert min(runs[row(p)] for p in range(oldest, position + 1)) > reach, "an inexact window was used"

    rig.runner._write = write_runs
    return rig


def skipped(rig):
    """Returns how many tokens have been allowed to skip since the last call."""
    count = sum(span.length for step in rig.runner.steps for span in step if span.may_skip)
    rig.runner.steps.clear()
    return count


def test_the_upper_layers():
    assert FLASH_41.upper_layers == range(21, 40)
    assert not FLASH.override({"num_hidden_layers": 2}).upper_layers


def test_a_long_prompt_skips_all_but_its_end_and_its_next_turn_resumes_there():
    rig = skipping_rig()
    first = rig.run(ids(7000))
    assert skipped(rig) == (6912 - 128 - REACH) // 512 * 512
    assert rig.run([*ids(7000), *first.token_ids, *ids(50, seed=1)]).cached_tokens == 6912
    assert skipped(rig) == 0


def test_prompt_logprobs_run_every_layer():
    rig = skipping_rig()
    rig.run(ids(5000), prompt_logprobs=0)
    assert skipped(rig) == 0


def test_a_branch_in_the_skipped_part_recomputes_only_the_reach_and_then_hits():
    rig = skipping_rig(window_blocks=200)
    rig.run(ids(8000))
    second, third = (rig.run([*ids(4096), *ids(10, seed)]) for seed in (1, 2))
    assert second.cached_tokens == (4096 - 128 - REACH) // 256 * 256
    assert third.cached_tokens == 4096


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_with_shared_prefixes_preemption_and_drafts(seed):
    rng = random.Random(seed)
    drafts = seed % 2 * 3
    window = rng.choice([16, 128, 300])
    sizes = {"devices": 1 + seed // 4, "window": window + bool(drafts), "draft_tokens": drafts, "max_context": 3072}
    rig = skipping_rig(2 * (window - 1), chunk_size=rng.choice([100, 256]), pages=20, window_blocks=80, **sizes)
    requests = []
    for number in range(20):
        prompt = [*ids(rng.randrange(2200), rng.randrange(2)), *ids(rng.choice([1, 250, 700]), 10 + number)]
        requests.append(rig.add(prompt, rng.choice([1, 20])))
        rig.step(rng.randrange(12))
        rig.check_books()
    rig.finish()
    for request in requests:
        request.check()
    assert skipped(rig) and any(request.result.cached_tokens for request in requests)


def test_a_step_skips_if_the_other_spans_are_few_and_whole():
    limits = dataclasses.replace(make_limits(2, context_parallel_buckets=(256,)), upper_reach=REACH)

    def choose(tokens, **fields):
        long = Span(0, 0, 0, [0] * 250, (), (), sample=False, may_skip=True)
        return choose_bucket(limits, [8, 256], [long, Span(1, 0, 0, [0] * tokens, (), (), sample=True, **fields)])

    assert choose(limits.rows) == Bucket(256, skipping=True)
    assert choose(limits.rows + 1) == Bucket(256)
    assert choose(1, transfers=Transfers()) == Bucket(256, context_parallel=True)
