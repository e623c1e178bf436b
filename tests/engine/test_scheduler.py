"""The scheduler, stepped by hand against a runner that checks every read."""

import dataclasses
import gc
from array import array

import numpy as np
import pytest

from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.routing_order import MAX_OVERTAKES, RoutingAwareOrder
from tests.support.fake_runner import EOS, make_limits
from tests.support.rig import Rig, ids, smallest_limits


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
    assert short.result.finish_reason == "length" and long.processor.request.num_computed >= 10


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


def test_requests_follow_their_prefix_until_its_rank_is_overloaded():
    rig = Rig(make_limits(devices=2, slots=32))
    rig.run(ids(300))
    home = rig.runner.admissions[0].dp_rank
    for seed in range(24):
        rig.add(ids(300) + ids(5, seed), 50)
        rig.step()
    ranks = [admission.dp_rank for admission in rig.runner.admissions[1:]]
    assert ranks[:4] == [home] * 4
    assert 10 <= ranks.count(home) <= 14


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
    rig = Rig(make_limits(slots=2), admission_order=RoutingAwareOrder(lambda tokens: loads[tokens[0]]))
    requests = [rig.add([kind]) for kind in [4, *[2] * 5, *[3] * 5, *[2, 3] * 40]]
    rig.finish()
    order = [admission.prompt[0] for admission in rig.runner.admissions]
    assert order[:10] == [2, 3] * 5 and order.index(4) in (MAX_OVERTAKES, MAX_OVERTAKES + 1)
    for request in requests:
        request.check()


@pytest.mark.parametrize("by_routing", [False, True])
def test_a_lower_priority_value_is_admitted_first(by_routing):
    order = RoutingAwareOrder(lambda tokens: np.array([1.0 / tokens[0]])) if by_routing else None
    rig = Rig(make_limits(slots=1), admission_order=order)
    for token, priority in [(7, 5), (4, 0), (3, -1), (5, 1), (2, -(2**63))]:
        rig.add([token], priority=priority)
    rig.finish()
    assert [admission.prompt[0] for admission in rig.runner.admissions] == [2, 3, 4, 5, 7]


def test_a_lower_priority_value_is_preempted_last():
    rig = Rig(smallest_limits(slots=2, chunk_size=512, max_context=512))
    older = rig.add(ids(250), 20)
    rig.step(2)
    urgent = rig.add(ids(250, 1), 20, priority=-1)
    rig.finish(urgent)
    assert rig.scheduler.stats().preemptions_total == 1 and not older.result.finish_reason
    rig.finish()
    older.check()
    urgent.check()


def test_an_urgent_request_is_not_overtaken_and_prefills_first():
    rig = Rig(smallest_limits(slots=4, chunk_size=64, max_context=1024))
    rig.add(ids(20), 10)
    rig.step()
    urgent = rig.add(ids(900), 1, priority=-1)
    short = rig.add(ids(20, 1), 1)
    rig.finish(urgent)
    assert not short.result.token_ids

    rig = Rig(make_limits(chunk_size=64))
    short = rig.add(ids(100), 1)
    urgent = rig.add(ids(640, 1), 1, priority=-1)
    rig.step(11)
    assert urgent.result.finish_reason and not short.result.token_ids


def test_only_requests_with_the_same_salt_share_the_prefix_cache():
    rig = Rig(make_limits())
    salts = [None, "a", "b", "\ud800"]
    first = [rig.add(ids(600), cache_salt=salt) for salt in salts]
    rig.step()
    assert rig.scheduler.stats().waiting == 0, "one waits for a prefix that it may not use"
    rig.finish()
    assert [request.result.cached_tokens for request in first] == [0] * 4
    assert [rig.run(ids(600), cache_salt=salt).cached_tokens for salt in salts] == [512] * 4


def test_a_salt_cannot_stand_for_a_prefix():
    rig = Rig(make_limits())
    page = [5] * 256
    rig.run(page + ids(300))
    assert rig.run(ids(300), cache_salt=array("i", page).tobytes().decode()).cached_tokens == 0


@pytest.mark.parametrize("draft_tokens", [0, 3, 8])
@pytest.mark.parametrize("min_tokens", [0, 1, 2, 7, 40])
def test_min_tokens_holds_back_the_stop_for_just_that_long_and_keeps_the_overlap(min_tokens, draft_tokens):
    rig = Rig(make_limits(draft_tokens=draft_tokens), script=lambda prompt: [prompt[0]] * 99)
    ending = rig.add([EOS] * 100, 99, min_tokens=min_tokens, ignore_eos=False)
    stopping = rig.add([9] * 100, 99, min_tokens=min_tokens, stop_token_ids=[9])
    rig.finish()
    for request, stop in ((ending, EOS), (stopping, 9)):
        assert request.result.finish_reason == "stop" and request.result.token_ids.index(stop) == min_tokens
    assert rig.runner.overlapped == len(rig.runner.steps) - 1


def test_min_tokens_costs_few_drafts():
    def steps(min_tokens):
        rig = Rig(make_limits(draft_tokens=3))
        rig.run(ids(10), 200, min_tokens=min_tokens)
        return len(rig.runner.steps)

    assert steps(100) <= steps(0) + 6 < 100


def test_experts_are_recorded_for_accepted_draft_tokens_only():
    rig = Rig(smallest_limits(slots=2, chunk_size=100, max_context=512, draft_tokens=3), record_experts=True)
    requests = [rig.add(ids(240, seed), 60) for seed in range(2)]
    rig.finish()
    stats = rig.scheduler.stats()
    assert stats.preemptions_total and 0 < stats.accepted_tokens_total < stats.draft_tokens_total
    for request in requests:
        assert request.result.experts.ravel().tolist() == request.prompt + request.result.token_ids[:-1]


def test_prompt_alternatives_come_in_bounded_pieces_that_the_garbage_collector_ignores():
    rig = Rig(make_limits(devices=8, chunk_size=4096, max_context=4096))
    requests = [rig.add(ids(1500), 0, prompt_logprobs=20), rig.add(ids(1500, 1), 0, prompt_logprobs=1)]
    rig.finish()
    assert [[span.length for span in step] for step in rig.runner.steps] == [[1024, 1500], [476]]
    result = requests[0].result
    requests[0].check()
    assert [next(iter(top.items())) for top in result.prompt_top_logprobs] == list(
        zip(requests[0].prompt[1:], result.prompt_logprobs, strict=True)
    )
    assert all(type(top) is dict and len(top) == 20 and not gc.is_tracked(top) for top in result.prompt_top_logprobs)


def test_an_aborted_prompts_alternatives_are_freed_a_little_at_a_time(monkeypatch):
    monkeypatch.setattr("dsv4jax.engine.stepper._FREED_PER_STEP", 200)
    rig = Rig(make_limits())
    request = rig.add(ids(1500), prompt_logprobs=20)
    rig.step(3)
    rig.abort(request)
    left = [len(rig.stepper._garbage)]
    while not rig.stepper.idle:
        rig.step()
        left.append(len(rig.stepper._garbage))
    assert left == [512, 312, 112, 0] and request.result.prompt_top_logprobs is None
