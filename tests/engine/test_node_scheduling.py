"""Scheduling for the node: the size of a step, the bound on its delay, and prompts that are split over the ranks."""

import dataclasses
import random
from array import array

import pytest

from dsv4jax.engine import buckets
from dsv4jax.engine.request import SamplingParams
from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.state import RequestState
from dsv4jax.engine.scheduler.step_size import PrefillDelay
from tests.support.fake_runner import make_limits
from tests.support.rig import Rig, ids


def node_limits(context_parallel=True, devices=8, slots=4, chunk_size=4096, max_context=16384, **options):
    """The buckets are those of a GPU."""
    split = buckets.context_parallel_buckets(chunk_size, on_gpu=True, slots=slots) if context_parallel else []
    return make_limits(
        devices,
        slots,
        chunk_size,
        max_context,
        **{"window_blocks": 600} | options,
        token_buckets=tuple(buckets.token_buckets(chunk_size, on_gpu=True)),
        context_parallel_buckets=tuple(split),
    )


def bucket(limits, spans):
    return buckets.choose_bucket(limits, buckets.plain_buckets(limits, on_gpu=True), spans)


def lengths(rig):
    return [[span.length for span in step] for step in rig.runner.steps]


def transfers(rig):
    return [span.transfers for step in rig.runner.steps for span in step if span.transfers]


def new_request(prompt_length, max_tokens):
    tokens = array("i", bytes(4 * prompt_length))
    return RequestState(tokens, prompt_length, prompt_length + max_tokens, SamplingParams(max_tokens), seed=0)


def real_share(limits, concurrency=64, finished=100):
    """The share of the padded tokens that are real, in the prefill steps of a closed loop once it has settled."""
    rng = random.Random(0)
    scheduler = Scheduler(limits, prefix_cache=False)
    for _ in range(concurrency):
        scheduler.add(new_request(rng.randint(6000, 10000), rng.randint(1, 1000)))
    real = padded = done = 0
    while done < finished:
        step = scheduler.plan()
        if done >= 8 and any(span.length > 1 for span in step.spans):
            real += sum(span.length for span in step.spans)
            padded += limits.dp_size * bucket(limits, step.spans).tokens
        for request, span in zip(step.requests, step.spans, strict=True):
            if span.sample:
                scheduler.record_token(request, 0)
                if len(request.tokens) == request.max_length:
                    scheduler.remove(request)
                    scheduler.add(new_request(rng.randint(6000, 10000), rng.randint(500, 1500)))
                    done += 1
    return real / padded


@pytest.mark.parametrize(("split", "slots", "least"), [(True, 16, 0.92), (True, 128, 0.9), (False, 128, 0.125)])
def test_the_share_of_real_tokens_in_a_closed_loop(split, slots, least):
    share = real_share(node_limits(split, slots=slots))
    print(f"context_parallel={split}, {slots} slots a rank: {share:.1%} of the tokens in prefill steps are real")
    assert share >= least


def test_splitting_adds_one_step_program_and_leaves_decode_to_the_plain_ones():
    limits = node_limits(slots=128)
    assert buckets.plain_buckets(limits, on_gpu=True) == [1, 2, 4, 8, 16, 32, 64, 128]
    assert limits.context_parallel_buckets == (160, 288, 544, 1056, 2080, 4096)
    assert buckets.plain_buckets(node_limits(slots=300), on_gpu=True)[-1] == 512


def test_one_prompt_is_spread_evenly_and_its_owner_samples():
    rig = Rig(node_limits())
    rig.run(ids(8192), 2)
    prefill, decode = rig.runner.steps
    assert [(span.start, span.length) for span in prefill] == [(1024 * i, 1024) for i in range(8)]
    assert len({span.dp_rank for span in prefill}) == 8 and prefill[-1].dp_rank == decode[0].dp_rank
    assert [bucket(rig.runner.limits, step)[:2] for step in rig.runner.steps] == [(1040, True), (1, False)]
    assert rig.scheduler.stats().pages_held == 0 and rig.scheduler.stats().pages_cached == 32


def test_prompts_that_fill_their_own_ranks_are_not_split():
    rig = Rig(node_limits(devices=2, chunk_size=512))
    requests = [rig.add(ids(1024, seed), 1) for seed in range(2)]
    rig.finish()
    assert lengths(rig) == [[512, 512]] * 2 and not transfers(rig)
    for request in requests:
        request.check()


def test_a_split_prompt_can_be_resumed_at_every_page_and_its_prefix_is_copied_once():
    rig = Rig(node_limits(devices=4, chunk_size=256))
    rig.run(ids(3000))
    assert not any(each.pages_before for each in transfers(rig))
    rig.runner.steps.clear()
    assert rig.run(ids(3000)[:1300] + ids(3000, 1)).cached_tokens == 1280
    (copy,) = [copy for each in transfers(rig) for copy in each.pages_before]
    assert (copy.start, copy.end, len(copy.targets)) == (0, 1280, 3) and len(transfers(rig)) == 3


def test_a_few_tokens_after_a_long_hit_are_not_worth_the_copy():
    rig = Rig(node_limits(devices=2, max_context=65536))
    rig.run(ids(40_000))
    rig.runner.steps.clear()
    assert rig.run(ids(40_000) + ids(200)).cached_tokens == 39_936
    assert not transfers(rig)


def test_a_million_tokens_take_32_steps_and_copy_each_page_once():
    limits = node_limits(slots=1, max_context=2**20)
    scheduler = Scheduler(limits, prefix_cache=False)
    request = new_request(2**20 - 1, 1)
    scheduler.add(request)
    copied = []
    for _ in range(32):
        last = scheduler.plan().spans[-1]
        assert not last.transfers.pages_before
        copied += [(copy.start, copy.end) for copy in last.transfers.pages_during]
    assert last.sample and [start for start, _ in copied[1:]] == [end for _, end in copied[:-1]]
    assert scheduler.stats().pages_held == 4096


@pytest.mark.parametrize("how", ["abort", "preempt"])
def test_helping_ranks_give_back_every_page_when_a_prefill_is_cut_short(how):
    rig = Rig(node_limits(chunk_size=256))
    request = rig.add(ids(8192))
    rig.step(2)
    assert rig.scheduler.stats().pages_held == 8 * 32
    rig.abort(request) if how == "abort" else rig.scheduler.preempt(request.processor.request)
    assert rig.scheduler.stats().pages_held == 0
    rig.check_books()
    rig.finish()
    request.check()


def test_a_guest_is_sent_away_before_a_request_is_preempted():
    rig = Rig(node_limits(devices=2, chunk_size=144, max_context=4096, pages=16))
    decoding = rig.add(ids(250), 300)
    rig.step(3)
    long = rig.add(ids(14 * 256, 1), 1)
    rig.step()
    host = rig.scheduler._ranks[decoding.processor.request.dp_rank]
    assert host.guests
    taken = host.kv_cache.page_pool.allocate()  # the one that was left for the decode
    rig.step(6)
    assert not host.guests and not long.result.token_ids
    host.kv_cache.page_pool.release(taken)
    rig.finish()
    assert rig.scheduler.stats().preemptions_total == 0
    decoding.check()
    long.check()


def test_each_rank_keeps_to_its_bound_on_prompt_alternatives():
    rig = Rig(node_limits())
    rig.run(ids(12288), 0, prompt_logprobs=20)
    assert lengths(rig) == [[1024] * 8, [512] * 8]


def test_a_short_prompt_is_split_beside_a_long_one():
    rig = Rig(node_limits(chunk_size=528, max_context=65536))
    long = rig.add(ids(60_000), 1)
    rig.step(2)
    short = rig.add(ids(2048, 1), 1)
    rig.step(2)
    assert short.result.finish_reason and not long.result.token_ids
    short.check()


@pytest.mark.parametrize(("prompt", "chunks"), [(2100, [2048, 52]), (4000, [4000]), (300, [300])])
def test_a_prompt_is_cut_where_that_saves_more_padding_than_a_step_costs(prompt, chunks):
    rig = Rig(node_limits(context_parallel=False))
    rig.run(ids(prompt), 1)
    assert lengths(rig) == [[chunk] for chunk in chunks]


@pytest.mark.parametrize("context_parallel", [False, True])
@pytest.mark.parametrize(("max_seconds", "most"), [(600, 528), (1, 256)])
def test_the_bound_on_the_delay_holds_only_while_a_request_decodes(context_parallel, max_seconds, most):
    limits = node_limits(context_parallel, devices=2)
    rig = Rig(limits, prefill_delay=PrefillDelay(max_seconds, lambda tokens, context: tokens))
    rig.add(ids(9000), 100)
    rig.step(4)
    assert bucket(limits, rig.runner.steps[0]).tokens == 4096
    rig.runner.steps.clear()
    rig.run(ids(5000, 1), 1)
    assert most // 2 < max(bucket(limits, step).tokens for step in rig.runner.steps) <= most


def test_a_bound_on_the_delay_shrinks_steps_as_the_context_grows():
    limits = dataclasses.replace(node_limits(context_parallel=False), dp_size=1)
    rig = Rig(limits, prefill_delay=PrefillDelay(2048 * 4096, lambda tokens, context: tokens * max(context, 1)))
    rig.add(ids(5), 100)
    rig.step(2)
    rig.run(ids(12000), 1)
    sizes = [bucket(limits, step).tokens for step in rig.runner.steps[2:]]
    assert sizes[:3] == [4096, 2048, 1024] and sizes[-4] == 512
