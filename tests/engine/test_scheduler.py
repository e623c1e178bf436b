"""The scheduler, stepped by hand against a runner that checks every read."""

import collections
import dataclasses
import random

import numpy as np
import pytest

from dsv4jax.engine.contract import min_window_blocks, pages_for
from dsv4jax.engine.frontend.intake import Intake
from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.routing_order import MAX_OVERTAKES, RoutingAwareOrder
from dsv4jax.engine.scheduler.scheduler import Scheduler
from dsv4jax.engine.stepper import Stepper
from tests.support.fake_runner import EOS, FakeRunner, make_limits, reference

VOCAB = 512


def ids(length, seed=0):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def smallest_limits(slots, chunk_size, max_context, window=128, devices=1):
    blocks = min_window_blocks(slots, chunk_size, window)
    return make_limits(
        devices, slots, chunk_size, max_context, window, pages=pages_for(max_context), window_blocks=blocks
    )


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    result: Result
    completion: object

    def check(self):
        tokens, logprobs = reference(self.prompt, self.params, VOCAB)
        scored = len(self.prompt) - 1
        made = len(self.result.token_ids)
        assert self.result.token_ids == tokens[:made]
        assert self.result.logprobs == logprobs[scored : scored + made]
        if self.result.finish_reason == "length":
            assert made == self.params.max_tokens
            if self.params.prompt_logprobs is not None:
                assert self.result.prompt_logprobs == logprobs[:scored]


class Rig:
    def __init__(self, limits, prefix_cache=True, leveller=None):
        self.runner = FakeRunner(limits)
        drafts = DraftLength(limits.draft_tokens, lambda *_: 1.0) if limits.draft_tokens else None
        self.scheduler = Scheduler(limits, prefix_cache=prefix_cache, draft_length=drafts, leveller=leveller)
        self.stepper = Stepper(self.runner, self.scheduler)
        self.intake = Intake(limits, None, EOS, prefix_cache)

    def add(self, prompt, max_tokens=4, **options):
        params = SamplingParams(max_tokens, seed=len(prompt), ignore_eos=True, logprobs=0, **options)
        result = Result()
        request = Request(prompt, params, result, self.intake.prepare(prompt, params, result.extend))
        self.stepper.add(request.completion)
        return request

    def abort(self, request):
        self._deliver(self.stepper.abort(request.completion))

    def step(self, count=1):
        for _ in range(count):
            launched, unread = len(self.runner.steps), self.runner.unread
            self._deliver(self.stepper.step())
            assert self.stepper.idle or unread or len(self.runner.steps) > launched, "deadlock"

    def finish(self, *requests):
        while not (all(request.result.finish_reason for request in requests) if requests else self.stepper.idle):
            self.step()

    def run(self, prompt, max_tokens=4, **options):
        request = self.add(prompt, max_tokens, **options)
        self.finish(request)
        request.check()
        return request.result

    def check_books(self):
        """Every item is free, cached or held by exactly those that count as its holders; only full ones are shared."""
        for device in self.scheduler._devices:
            assert sorted(device.free_slots + [job.slot for job in device.running]) == list(
                range(self.runner.limits.slots)
            )
            for pool, tables in (
                (device.cache.pages, [job.pages for job in device.running]),
                (device.cache.blocks, [job.window_blocks[job.first_block :] for job in device.running]),
            ):
                holders = collections.Counter(item for table in tables for item in table)
                cached = [item for tier in pool._cached for item in tier]
                assert sorted([*holders, *cached, *pool._free]) == list(range(pool.size))
                assert pool._holders == [holders[item] for item in range(pool.size)]
                assert (pool.held, pool.cached) == (len(holders), len(cached))

    @staticmethod
    def _deliver(updates):
        for completion, result in updates:
            completion.on_result(result)


@pytest.mark.parametrize("seed", range(36))
def test_random_traffic_keeps_the_books_and_the_answers(seed):
    rng = random.Random(seed)
    chunk_size = rng.choice([3, 64, 127, 129, 300, 1024])
    context = 600 if chunk_size == 3 else rng.choice([700, 1024, 1500])
    limits = smallest_limits(
        rng.choice([1, 3, 6]), chunk_size, context, rng.choice([4, 128, 130, 300]), rng.choice([1, 3])
    )
    if seed % 2:
        limits = dataclasses.replace(limits, pages=limits.pages * 2, window_blocks=limits.window_blocks + 4)
    if seed % 3 == 0:
        limits = dataclasses.replace(limits, draft_tokens=rng.choice([1, 3, 8]))
    leveller = RoutingAwareOrder(lambda tokens: np.eye(2)[tokens[-1] % 2]) if seed % 5 == 0 else None
    rig = Rig(limits, prefix_cache=seed % 8 != 7, leveller=leveller)
    requests = []
    for _ in range(60):
        action = rng.random()
        if action < 0.45:
            earlier = rng.choice(requests) if requests else None
            stem = earlier.prompt + earlier.result.token_ids if earlier and rng.random() < 0.7 else []
            stem = stem[: rng.choice([255, 256, 257, 515, context])]
            prompt = (stem + ids(rng.choice([0, 1, 30, 250, 500]), rng.random()))[: context - 1] or [5]
            max_tokens = min(rng.choice([0, 1, 2, 12, 40, 140]), context - len(prompt))
            requests.append(rig.add(prompt, max_tokens, prompt_logprobs=rng.choice([None, None, None, 0])))
        elif action < 0.55 and requests:
            rig.abort(rng.choice(requests[-5:]))
        elif action < 0.57:
            rig.scheduler.drop_prefix_cache()
        for _ in range(rng.choice([0, 1, 2, 15])):
            rig.step()
            rig.check_books()
    rig.finish()
    rig.check_books()
    stats = rig.scheduler.stats()
    assert (stats.running, stats.waiting, stats.pages_held) == (0, 0, 0)
    assert not rig.scheduler._promised
    for request in requests:
        assert request.result.finish_reason in ("length", "abort")
        request.check()


@pytest.mark.parametrize("pool", ["pages", "window_blocks"])
def test_a_pool_below_the_smallest_is_refused(pool):
    limits = smallest_limits(4, 300, 1000)
    with pytest.raises(ValueError, match=f"{getattr(limits, pool)} {pool.replace('_', ' ')}"):
        Scheduler(dataclasses.replace(limits, **{pool: getattr(limits, pool) - 1}))


def test_long_prompts_all_finish_on_the_smallest_pools():
    rig = Rig(smallest_limits(slots=4, chunk_size=512, max_context=4096))
    requests = [rig.add(ids(4096 - 8 - 150 * i, i), 8) for i in range(16)] + [rig.add(ids(3))]
    rig.finish()
    for request in requests:
        assert request.result.finish_reason == "length"
        request.check()


def test_one_prefill_gets_whole_chunks_on_the_smallest_pools():
    rig = Rig(smallest_limits(slots=1, chunk_size=300, max_context=3001))
    rig.run(ids(3000), 1)
    assert [span.length for (span,) in rig.runner.steps] == [300] * 10


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preemption_changes_no_result(prefix_cache):
    rig = Rig(smallest_limits(slots=4, chunk_size=100, max_context=1024), prefix_cache)
    requests = [rig.add(ids(250 - i, i), 400, prompt_logprobs=0 if i % 2 else None) for i in range(4)]
    rig.finish()
    assert rig.scheduler.stats().preemptions_total >= 2
    for request in requests:
        assert request.result.finish_reason == "length" and request.result.cached_tokens == 0
        request.check()


def test_preemption_in_the_middle_of_scoring_a_prompt():
    rig = Rig(smallest_limits(slots=2, chunk_size=32, max_context=1024))
    first = rig.add(ids(250), 30)
    rig.step(8)
    second = rig.add(ids(700, 1), prompt_logprobs=0)
    rig.finish()
    assert rig.scheduler.stats().preemptions_total == 1
    first.check()
    second.check()


def test_decodes_and_short_prompts_go_on_during_a_long_prefill():
    rig = Rig(make_limits(chunk_size=64, max_context=8192))
    decoding = rig.add(ids(5), 100)
    rig.step(2)
    long = rig.add(ids(8000))
    before = len(decoding.result.token_ids)
    rig.step(10)
    short = rig.add(ids(60, 1), 1)
    rig.step(3)
    assert len(decoding.result.token_ids) == before + 13
    assert short.result.finish_reason == "length" and not long.result.token_ids


@pytest.mark.parametrize("chunk_size", [1, 2, 3])
def test_nobody_starves_when_the_chunk_is_smaller_than_the_batch(chunk_size):
    rig = Rig(make_limits(slots=8, chunk_size=chunk_size))
    decoding = [rig.add([2 + i], 500) for i in range(6)]
    long, short = rig.add(ids(1000)), rig.add(ids(10, 1), 1)
    rig.step(120)
    made = [len(request.result.token_ids) for request in decoding]
    assert min(made) >= 10 and max(made) - min(made) <= 1
    assert short.result.finish_reason == "length" and long.completion.job.computed >= 10


def test_a_stream_of_short_prompts_starves_no_long_one():
    """The long one first needs the whole page pool to drain, and then a share of each chunk."""
    rig = Rig(smallest_limits(slots=4, chunk_size=64, max_context=1024))
    rig.add(ids(20), 6)
    rig.step()
    long = rig.add(ids(1000))
    for turn in range(300):
        rig.add(ids(20, turn), 6)
        rig.step()
    assert long.result.finish_reason == "length"


def test_a_short_prompt_overtakes_one_that_does_not_fit():
    rig = Rig(smallest_limits(slots=4, chunk_size=64, max_context=1024))
    rig.add(ids(20), 200)
    long = rig.add(ids(1000))
    rig.run(ids(20, 1))
    assert not long.result.token_ids


def test_each_step_is_launched_before_the_last_is_read():
    rig = Rig(make_limits())
    rig.run(ids(600), 20)
    assert rig.runner.overlapped == len(rig.runner.steps) - 1 == 21


@pytest.mark.parametrize("steps", [0, 1, 3, 12], ids=["waiting", "launched", "prefill", "decode"])
def test_abort_frees_everything_at_once(steps):
    rig = Rig(make_limits(chunk_size=100))
    request = rig.add(ids(900), 100)
    rig.step(steps)
    rig.abort(request)
    stats = rig.scheduler.stats()
    assert (request.result.finish_reason, stats.running, stats.waiting, stats.pages_held) == ("abort", 0, 0, 0)
    rig.check_books()
    rig.run(ids(900))


@pytest.mark.parametrize("window", [4, 128, 300])
@pytest.mark.parametrize("shared", [255, 256, 257, 515])
def test_repeats_and_forks_hit_at_whole_pages(shared, window):
    rig = Rig(make_limits(devices=2, window=window))
    prompt = ids(shared)
    assert rig.run(prompt).cached_tokens == rig.run(ids(600, 1)).cached_tokens == 0
    assert rig.run(prompt).cached_tokens == (shared - 1) // 256 * 256
    forks = [rig.add(prompt + ids(300, seed)) for seed in (2, 3)]
    rig.finish()
    for fork in forks:
        assert fork.result.cached_tokens == shared // 256 * 256
        fork.check()


def test_equal_pages_after_different_ones_do_not_hit():
    rig = Rig(make_limits())
    rig.run(ids(256, 1) + ids(300))
    rig.run(ids(256, 2) + ids(1))
    assert rig.run(ids(256, 2) + ids(300)).cached_tokens == 256


def test_generated_tokens_are_cached_for_the_next_turn():
    rig = Rig(make_limits())
    reply = rig.run(ids(100), 700).token_ids
    assert rig.run(ids(100) + reply + ids(9)).cached_tokens == 768


def test_a_branch_point_becomes_resumable_and_outlives_long_prefills():
    rig = Rig(make_limits(slots=1, max_context=8192, pages=128, window_blocks=12))
    system = ids(600)
    hits = [rig.run(system + ids(5000, seed)).cached_tokens for seed in (1, 2, 3, 4)]
    assert hits == [0, 0, 512, 512]


def test_one_prompt_sampled_many_times_is_prefilled_once():
    rig = Rig(make_limits())
    requests = [rig.add(ids(1100)) for _ in range(4)]
    rig.finish()
    assert [request.result.cached_tokens for request in requests] == [0, 1024, 1024, 1024]


def test_prompt_logprobs_skip_the_cache():
    rig = Rig(make_limits())
    rig.run(ids(600))
    assert rig.run(ids(600), prompt_logprobs=0).cached_tokens == 0


def test_dropping_the_cache_also_covers_running_requests():
    rig = Rig(make_limits())
    rig.run(ids(600))
    rig.add(ids(1500, 1))
    rig.step(2)
    rig.scheduler.drop_prefix_cache()
    rig.finish()
    assert rig.scheduler.stats().pages_cached == 0
    assert rig.run(ids(600)).cached_tokens == rig.run(ids(1500, 1)).cached_tokens == 0


def test_requests_follow_their_prefix_until_its_device_is_overloaded():
    rig = Rig(make_limits(devices=2, slots=32))
    rig.run(ids(300))
    home = rig.runner.admissions[0].dp_rank
    for seed in range(24):
        rig.add(ids(300) + ids(5, seed), 50)
        rig.step()
    devices = [admission.dp_rank for admission in rig.runner.admissions[1:]]
    assert devices[:4] == [home] * 4
    assert 10 <= devices.count(home) <= 14


@pytest.mark.parametrize("together", [False, True], ids=["in_turn", "together"])
@pytest.mark.parametrize(("pages", "share"), [(136, 1.0), (80, 0.55)], ids=["fits", "overflows"])
def test_interleaved_conversations_hit_under_memory_pressure(pages, share, together):
    """They end up needing 128 pages, and write eight times as many window blocks as there are."""
    rig = Rig(make_limits(slots=4, chunk_size=512, max_context=4096, pages=pages, window_blocks=32))
    histories = [[] for _ in range(8)]
    possible = hit = 0
    for turn in range(12):
        requests = []
        for i, history in enumerate(histories):
            possible += max(len(history) - 1, 0) // 256 * 256
            requests.append(rig.add(history + ids(320, 8 * turn + i), 12))
            if not together:
                rig.finish()
        rig.finish()
        histories = [request.prompt + request.result.token_ids for request in requests]
        hit += sum(request.result.cached_tokens for request in requests)
    assert hit >= share * possible
    assert sum(request.result.cached_tokens for request in requests) > 0
    for request in requests:
        request.check()


def test_routing_aware_admission_mixes_unlike_requests_and_bounds_the_delay():
    loads = {2: np.array([1.0, 0]), 3: np.array([0, 1.0]), 4: np.array([9.0, 9.0])}
    rig = Rig(make_limits(slots=2), leveller=RoutingAwareOrder(lambda tokens: loads[tokens[0]]))
    requests = [rig.add([kind]) for kind in [4, *[2] * 5, *[3] * 5, *[2, 3] * 40]]
    rig.finish()
    order = [admission.prompt[0] for admission in rig.runner.admissions]
    assert order[:10] == [2, 3] * 5 and order.index(4) in (MAX_OVERTAKES, MAX_OVERTAKES + 1)
    for request in requests:
        request.check()
