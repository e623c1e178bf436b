"""The host tier and the export of prefixes, over the fake runner. It fails on any page that is stale or misplaced."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import random
from concurrent.futures import Future

import numpy as np
import pytest

from dsv4jax.engine import cache_mover
from dsv4jax.engine.contract import BLOCKS_PER_LAUNCH, MAX_STAGED, MAX_UNFETCHED
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import InvalidRequest, Result, SamplingParams
from tests.engine.test_traffic import random_context_parallel_rig, random_rig, run_random_traffic
from tests.support.fake_runner import EOS, FakeRunner, make_limits, reference
from tests.support.rig import VOCAB, Rig, ids

BLOCK_BYTES = 2048  # of a page, and of a window block, in the fake runner


class Bus:
    """Stands in for the mover's threads. A task runs when the test says so, or when something waits for it."""

    def __init__(self):
        self.tasks = collections.deque()
        self.forced = 0  # how many tasks something has waited for

    def submit(self, function, *args):
        future = _Forcing(self)
        self.tasks.append(lambda: future.set_result(function(*args)))
        return future

    def run(self, count=None):
        for _ in range(len(self.tasks) if count is None else min(count, len(self.tasks))):
            self.tasks.popleft()()


class _Forcing(Future):
    def __init__(self, bus):
        super().__init__()
        self._bus = bus

    def result(self, timeout=None):
        while not self.done():
            self._bus.run(1)
            self._bus.forced += 1
        return super().result()


@pytest.fixture
def bus(monkeypatch):
    bus = Bus()
    monkeypatch.setattr(cache_mover, "_spill_threads", bus)
    monkeypatch.setattr(cache_mover, "_restore_threads", bus)
    monkeypatch.setattr(cache_mover, "_IDLE_WAIT_S", 0)
    return bus


class TierRig(Rig):
    """Before each step, as many of the bus's tasks run as `pace` says."""

    def __init__(self, bus, limits, blocks=1000, **options):
        super().__init__(
            dataclasses.replace(limits, moves_cache=True), host_cache_bytes=blocks * BLOCK_BYTES, **options
        )
        self.bus = bus
        self.pace = lambda: None

    def step(self, count=1):
        for _ in range(count):
            self.bus.run(self.pace())
            super().step()

    def evict_all(self):
        """Fills every rank's pages with other prompts."""
        limits = self.runner.limits
        for _ in range(limits.pages * 256 // limits.max_context):
            seeds = [(self.scheduler.stats().steps_total, rank) for rank in range(limits.dp_size)]
            self.finish(*(self.add(ids(limits.max_context - 1, str(seed)), 1) for seed in seeds))

    def check_books(self):
        super().check_books()
        host_cache = self.scheduler._host_cache
        assert host_cache.used_bytes == BLOCK_BYTES * len(host_cache._blocks) <= host_cache.capacity_bytes
        mover = self.stepper._mover
        assert len(mover._staged) <= MAX_STAGED and len(mover._unfetched) <= MAX_UNFETCHED


def small(**options):
    return make_limits(**{"slots": 2, "max_context": 2048, "pages": 8, "window_blocks": 8} | options)


@pytest.mark.parametrize("length", [256, 257, 511, 512, 513, 1500])
def test_an_evicted_prompt_comes_back(bus, length):
    rig = TierRig(bus, small())
    rig.run(ids(length))
    rig.evict_all()
    pages = (length - 1) // 256
    assert rig.run(ids(length)).cached_tokens == pages * 256
    assert rig.scheduler.stats().restored_pages_total == pages


def test_a_restored_page_is_not_copied_out_again(bus):
    rig = TierRig(bus, small())
    prompts = [ids(2000, seed) for seed in range(3)]
    for prompt in prompts + prompts[:1]:
        rig.run(prompt)
    spilled = rig.scheduler.stats().spilled_pages_total
    assert [rig.run(prompt).cached_tokens for prompt in prompts[1:] + prompts] == [1792] * 5
    assert rig.scheduler.stats().spilled_pages_total == spilled == 21


def test_a_prefix_comes_to_any_rank_from_the_host_and_from_other_ranks(bus):
    rig = TierRig(bus, small(devices=2, slots=1))
    prompt = ids(1900)
    rig.run(prompt)
    occupant = rig.add(prompt[:600] + ids(900, 1), 400)  # It holds the start on rank 0, and evicts the rest.
    rig.step(20)
    assert occupant.processor.request.dp_rank == 0
    assert rig.run(prompt).cached_tokens == 1792
    assert rig.runner.admissions[-1].dp_rank == 1 and 0 < rig.scheduler.stats().restored_pages_total < 7


def test_others_run_while_a_request_waits_for_its_pages(bus):
    rig = TierRig(bus, small())
    rig.run(ids(1000))
    rig.evict_all()
    rig.pace = lambda: 0
    waiting = rig.add(ids(1000))
    assert rig.run(ids(300, 1), 20).finish_reason == "length" and not waiting.result.token_ids
    rig.pace = lambda: 1
    rig.finish()
    waiting.check()
    assert waiting.result.cached_tokens == 768


def test_samples_of_one_prompt_share_one_restore(bus):
    rig = TierRig(bus, small(slots=3, window_blocks=10))
    rig.run(ids(1000))
    rig.evict_all()
    samples = [rig.add(ids(1000), seed=seed) for seed in range(3)]
    rig.finish()
    assert [sample.result.cached_tokens for sample in samples] == [768] * 3
    assert rig.scheduler.stats().restored_pages_total == 3


def test_a_cancelled_restore_writes_nothing_and_loses_nothing(bus):
    rig = TierRig(bus, small())
    rig.run(ids(1900))
    rig.evict_all()
    rig.pace = lambda: 0
    cancelled = rig.add(ids(1900))
    rig.step(2)
    rig.abort(cancelled)
    heir = rig.add(ids(1900, 1), 30)  # It gets the same pages, and has filled them when the old data arrives.
    rig.step(12)
    rig.pace = lambda: None
    rig.finish()
    heir.check()
    assert rig.run(ids(1900)).cached_tokens == 1792


def test_another_salt_finds_nothing(bus):
    rig = TierRig(bus, small())
    rig.run(ids(1000), cache_salt="a")
    rig.evict_all()
    assert [rig.run(ids(1000), cache_salt=salt).cached_tokens for salt in (None, "b", "a")] == [0, 0, 768]


@pytest.mark.parametrize("during_restore", [False, True])
def test_the_tier_is_dropped_with_the_prefix_cache(bus, during_restore):
    rig = TierRig(bus, small())
    rig.run(ids(1000))
    rig.evict_all()
    if during_restore:
        rig.add(ids(1000))
        rig.step()
        assert rig.restoring
    rig.scheduler.drop_prefix_cache()
    rig.finish()
    assert rig.scheduler.stats().host_cache_used_bytes == 0
    assert rig.run(ids(1000)).cached_tokens == 0


def test_a_full_tier_drops_the_oldest(bus):
    rig = TierRig(bus, small(), blocks=20)
    for seed in range(6):
        rig.run(ids(2000, seed))
    stats = rig.scheduler.stats()
    assert stats.host_cache_used_bytes == stats.host_cache_bytes and stats.dropped_pages_total > 0
    assert [rig.run(ids(2000, seed)).cached_tokens for seed in (4, 0)] == [1792, 0]


def test_a_burst_keeps_to_the_room_on_the_devices(bus, monkeypatch):
    monkeypatch.setattr(cache_mover, "BLOCKS_PER_LAUNCH", dict.fromkeys(BLOCKS_PER_LAUNCH, 1))
    length = 256 * (MAX_UNFETCHED + 2)
    rig = TierRig(bus, small(max_context=length + 256, pages=MAX_UNFETCHED + 3, chunk_size=2048, window_blocks=24))
    rig.pace = lambda: int(rig.restoring)
    for seed in (0, 1, 0):
        request = rig.add(ids(length + 1, seed))
        while not rig.stepper.idle:
            rig.step()
            rig.check_books()
    request.check()
    assert request.result.cached_tokens == length


def test_a_restore_overwrites_no_page_that_has_yet_to_be_read(bus, monkeypatch):
    monkeypatch.setattr(cache_mover, "BLOCKS_PER_LAUNCH", dict.fromkeys(BLOCKS_PER_LAUNCH, 1))
    monkeypatch.setattr(cache_mover, "_KEPT_FOR_STEPS", MAX_UNFETCHED - 1)
    rig = TierRig(bus, small())
    assert [rig.run(ids(2000, seed)).cached_tokens for seed in (0, 1, 0, 1)] == [0, 0, 1792, 1792]


def test_a_helping_rank_reads_its_pages_before_a_split_prompt_s_copies_land_on_them(bus, monkeypatch):
    monkeypatch.setattr(cache_mover, "BLOCKS_PER_LAUNCH", dict.fromkeys(BLOCKS_PER_LAUNCH, 1))
    monkeypatch.setattr(cache_mover, "_KEPT_FOR_STEPS", MAX_UNFETCHED - 1)
    rig = TierRig(bus, small(devices=2, chunk_size=256, window_blocks=40, context_parallel_buckets=(128, 256)))
    first, second = ids(1300), ids(2000, 1)
    rig.finish(rig.add(first), rig.add(second))
    assert rig.run(first + ids(700, 2)).cached_tokens == 1280
    assert any(span.transfers and span.transfers.pages_before for step in rig.runner.steps[-10:] for span in step)
    assert rig.run(second).cached_tokens == 1792


def test_a_burst_of_evictions_does_not_hold_up_the_step(bus, monkeypatch):
    monkeypatch.setattr(cache_mover, "BLOCKS_PER_LAUNCH", dict.fromkeys(BLOCKS_PER_LAUNCH, 1))
    length = 256 * 2 * MAX_UNFETCHED
    rig = TierRig(bus, small(max_context=length + 256, pages=2 * MAX_UNFETCHED + 1, chunk_size=1024, window_blocks=99))
    rig.run(ids(length + 1))
    rig.pace = lambda: 0
    steps = len(rig.runner.steps)
    rig.add(ids(length + 1, 1))
    rig.step(3)
    assert len(rig.runner.steps) == steps + 3 and rig.scheduler.stats().spilled_pages_total == 2 * MAX_UNFETCHED
    assert bus.forced == 0
    rig.pace = lambda: 1
    assert rig.run(ids(length + 1)).cached_tokens == length


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(i, marks=pytest.mark.extra) for i in range(8, 150))])
def test_random_traffic_loses_no_page_and_is_served_none_that_is_stale(bus, seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 5 < 4:  # so that pages stay in the backlog
        monkeypatch.setattr(cache_mover, "BLOCKS_PER_LAUNCH", dict.fromkeys(BLOCKS_PER_LAUNCH, 1))
        monkeypatch.setattr(cache_mover, "_KEPT_FOR_STEPS", MAX_UNFETCHED - 1)
    limits = (random_rig, random_context_parallel_rig)[seed % 4 == 2](seed, rng).runner.limits
    has_room = seed % 3 != 1
    rig = TierRig(bus, limits, blocks=10_000 if has_room else rng.choice([6, 30]))
    rig.pace = lambda: rng.choice([0, 0, 0, 1, 5])
    ranks = rig.scheduler._ranks
    host_cache = rig.scheduler._host_cache
    drop = rig.scheduler.drop_prefix_cache
    start_restore = rig.stepper._mover.restore
    check_books = rig.check_books
    stale = set()
    computed = set()

    def update_weights():
        """What was computed before is wrong from now on, wherever it is kept but in a running request."""
        stale.update(host_cache._blocks.values())
        for rank in ranks:
            rig.runner._pages[rank.index, [page for tier in rank.kv_cache.page_pool._cached for page in tier]] = -1
        computed.clear()
        drop()

    def restore(request):
        assert stale.isdisjoint(move.host for move in request.restore)
        start_restore(request)

    def check_that_no_page_is_lost():
        check_books()
        on_ranks = {key for rank in ranks for key in rank.kv_cache.page_pool._by_key}
        assert not has_room or all(key in host_cache for key in computed - on_ranks)
        computed.update(on_ranks)

    rig.stepper._mover.restore = restore
    rig.scheduler.drop_prefix_cache = update_weights
    rig.check_books = check_that_no_page_is_lost
    run_random_traffic(rig, rng, lengths=[0, 1, 30, 250, 500, 900])
    assert rig.scheduler.stats().spilled_pages_total or seed >= 8


@pytest.fixture
def engines():
    """Makes engines that step on their own threads, as the mover then does too."""
    with contextlib.ExitStack() as stack:

        def make(**limits):
            runner = FakeRunner(make_limits(**{"moves_cache": True} | limits))
            engine = EngineCore(runner, tokenizer=None, eos_token_id=EOS, kv_transfer=runner.limits.moves_cache)
            stack.enter_context(contextlib.closing(engine))
            engine.start()
            return engine

        yield make


PARAMS = SamplingParams(6, seed=1, ignore_eos=True)


def submit(engine, prompt, params=PARAMS, **options):
    """Returns the handle, and a function that waits for the whole result."""
    result, ended = Result(), Future()

    def on_result(delta):
        result.extend(delta)
        if delta.finish_reason:
            ended.set_result(result)

    return engine.submit(prompt, params, on_result, **options), functools.partial(ended.result, 120)


def export(engine, prompt):
    exported = Future()
    submit(engine, prompt, SamplingParams(1), export=exported)
    return exported.result(120)


@pytest.mark.parametrize("length", [1, 5, 256, 257, 512, 513, 2000])
def test_another_engine_resumes_from_an_exported_prefix(engines, length):
    prefix = export(engines(devices=2, context_parallel_buckets=(128, 256)), ids(length))
    _, result = submit(engines(devices=3), ids(length), prefix=prefix)
    assert result().cached_tokens == prefix.tokens == length - 1
    assert result().token_ids == reference(ids(length), PARAMS, VOCAB)[0]


def test_a_prefix_of_other_tokens_or_from_before_a_drop_is_not_used(engines):
    prefix = export(engines(), ids(600))
    engine = engines()
    assert submit(engine, ids(600, 1), prefix=prefix)[1]().cached_tokens == 0
    engine.pause()
    _, result = submit(engine, ids(600), prefix=prefix)
    engine.drop_prefix_cache()
    engine.resume()
    assert result().cached_tokens == 0


def test_a_prefix_that_comes_just_after_a_drop_is_used(engines):
    prefix = export(engines(), ids(600))
    engine = engines()
    with engine._lock:  # so that the stepping thread learns of both at once
        engine.drop_prefix_cache()
        _, result = submit(engine, ids(600), prefix=prefix)
    assert result().cached_tokens == 599


def test_a_tail_serves_only_its_own_prompt_and_the_whole_pages_serve_any(engines):
    prompt = ids(600)
    prefix = export(engines(), prompt)
    for other in (prompt[:599], [*prompt, 7], [*prompt[:520], 1, *prompt[521:]]):
        _, result = submit(engines(), other, prefix=prefix)
        assert (result().cached_tokens, result().token_ids) == (512, reference(other, PARAMS, VOCAB)[0])


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(i, marks=pytest.mark.extra) for i in range(8, 150))])
def test_random_handovers_keep_the_books_and_the_answers(bus, seed):
    """Prompts end on and beside every boundary of blocks and windows, in pools as small as they may be."""
    rng = random.Random(seed)
    limits = (random_rig, random_context_parallel_rig)[seed % 2](seed, rng).runner.limits
    sender = TierRig(bus, limits)
    receiver = TierRig(bus, dataclasses.replace(limits, dp_size=2))
    receiver.pace = lambda: rng.choice([0, 1, 5])
    ends = [block + offset for block in (256, 384) for offset in (-2, -1, 0, 1, 2, 8, 9, 44, 45)]
    handed_over = []
    for lengths in itertools.batched(rng.sample(ends, 12), 3):
        sent = [sender.add(ids(length, rng.randrange(2)), rng.choice([1, 9])) for length in lengths]
        exports = [Future() for _ in sent]
        for request, exported in zip(sent, exports, strict=True):
            request.processor.request.export = exported
        sender.finish()
        bus.run()
        for request, exported in zip(sent * 2, exports * 2, strict=True):
            handed_over.append(receiver.add(request.prompt, rng.choice([1, 12, 140])))
            handed_over[-1].processor.request.prefix = exported.result(0)
            for _ in range(rng.choice([0, 1, 4])):
                receiver.step()
                receiver.check_books()
            if rng.random() < 0.15:
                receiver.abort(handed_over[-1])
    receiver.finish()
    receiver.check_books()
    assert receiver.scheduler.stats().pages_held == 0 and not receiver.scheduler._queue._inflight_prefixes
    for request in handed_over:
        request.check()
        assert request.result.finish_reason == "abort" or request.result.cached_tokens == len(request.prompt) - 1


def test_an_export_is_cancelled_with_its_request(engines):
    engine = engines()
    engine.pause()
    exported = Future()
    handle, result = submit(engine, ids(600), export=exported)
    handle.cancel()
    assert result().finish_reason == "abort" and exported.cancelled()


def test_a_prefix_that_does_not_fit_the_engine_is_refused(engines):
    prefix = export(engines(), ids(600))
    with pytest.raises(InvalidRequest, match="need an engine with kv_transfer"):
        submit(engines(moves_cache=False), ids(600), prefix=prefix)
    for wrong in (np.zeros(3, np.uint32), np.zeros(512, np.int64), None):
        with pytest.raises(InvalidRequest, match="prefix's pages must be a NumPy array of 512 uint32 words"):
            submit(engines(), ids(600), prefix=dataclasses.replace(prefix, pages=dict.fromkeys(prefix.pages, wrong)))
