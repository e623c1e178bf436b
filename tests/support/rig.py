"""Two ways to drive the engine's host side over a `FakeRunner`: stepped by hand, and through `submit`."""

import collections
import dataclasses
import queue
import random

from dsv4jax.config.units import WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import min_window_blocks, pages_for, window_reach
from dsv4jax.engine.frontend.intake import Intake
from dsv4jax.engine.frontend.output import OutputProcessor
from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.host_cache import HostCache
from dsv4jax.engine.scheduler.state import RequestStatus
from dsv4jax.engine.stepper import Stepper
from tests.support.fake_runner import EOS, FakeRunner, make_limits, reference

VOCAB = 512


def ids(length, seed=0):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def smallest_limits(slots, chunk_size, max_context, window=128, devices=1, draft_tokens=0):
    return make_limits(
        devices=devices,
        slots=slots,
        chunk_size=chunk_size,
        max_context=max_context,
        window=window,
        pages=pages_for(max_context),
        window_blocks=min_window_blocks(slots, chunk_size, window),
        draft_tokens=draft_tokens,
    )


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    result: Result
    processor: OutputProcessor

    def check(self):
        """The result so far is what the fake model gives with no cache, no batch and no drafts."""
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
    """A scheduler and a stepper with no thread. With `draft_tokens` in its limits, it drafts as much as fits."""

    def __init__(
        self,
        limits,
        prefix_cache=True,
        admission_order=None,
        tokenizer=None,
        prefill_delay=None,
        host_cache_bytes=None,
        **runner_options,
    ):
        self.runner = FakeRunner(limits, **runner_options)
        drafts = DraftLength(limits.draft_tokens, lambda *_: 1.0) if limits.draft_tokens else None
        self.scheduler = Scheduler(
            limits,
            prefix_cache=prefix_cache,
            draft_length=drafts,
            admission_order=admission_order,
            prefill_delay=prefill_delay,
            host_cache=host_cache_bytes and HostCache(host_cache_bytes, self.runner.cache_io.words),
        )
        self.stepper = Stepper(self.runner, self.scheduler)
        self.intake = Intake(limits, tokenizer, eos_token_id=EOS, prefix_cache=prefix_cache)

    def add(self, prompt, max_tokens=4, **options):
        params = SamplingParams(max_tokens, **{"seed": len(prompt), "ignore_eos": True, "logprobs": 0} | options)
        result = Result()
        request = Request(prompt, params, result, self.intake.prepare(prompt, params, result.extend))
        self.stepper.add(request.processor)
        return request

    @property
    def restoring(self):
        return self.stepper._mover is not None and self.stepper._mover.busy

    def abort(self, request):
        self._deliver(self.stepper.abort(request.processor))

    def step(self, count=1):
        for _ in range(count):
            launched = len(self.runner.steps)
            was_waiting = self.runner.unread or self.stepper._masks.busy or self.stepper._garbage
            was_waiting = was_waiting or self.restoring
            self._deliver(self.stepper.step())
            was_waiting = was_waiting or self.restoring
            assert self.stepper.idle or was_waiting or len(self.runner.steps) > launched, "deadlock"

    def finish(self, *requests):
        while not (all(request.result.finish_reason for request in requests) if requests else self.stepper.idle):
            self.step()

    def run(self, prompt, max_tokens=4, **options):
        request = self.add(prompt, max_tokens, **options)
        self.finish(request)
        request.check()
        return request.result

    def check_books(self):
        """Every slot and block is free, cached or held by exactly those requests that count as its holders."""
        assert all(request.status.name.startswith("WAITING") for request in self.scheduler._queue.waiting)
        for rank in self.scheduler._ranks:
            assert all(request.status is RequestStatus.RUNNING for request in rank.running)
            slots = rank.free_slots + [request.slot for request in rank.running]
            assert sorted(slots) == list(range(self.runner.limits.slots))
            assert rank.kv_cache.block_tables.keys() == set(rank.running)
            for request, table in rank.kv_cache.block_tables.items():
                # An accepted draft token moves a request between two plans, and a restore holds all that it writes.
                if not (self.runner.limits.draft_tokens or request.restore):
                    behind = request.num_computed - window_reach(self.runner.limits.window)
                    assert table.first_window_block == max(behind, 0) // WINDOW_BLOCK_TOKENS
            guest_slots = rank.free_guest_slots + [guest.slot for guest in rank.guests.values()]
            assert sorted(guest_slots) == [len(slots) + i for i in range(self.runner.limits.guest_slots)]
            assert rank.kv_cache.guest_tables.keys() == rank.guests.keys()
            for guest in rank.guests:
                assert guest.status is RequestStatus.RUNNING and guest.dp_rank != rank.index and not guest.has_sampled
            tables = [*rank.kv_cache.block_tables.values(), *rank.kv_cache.guest_tables.values()]
            _check_pool(rank.kv_cache.page_pool, [table.pages for table in tables])
            _check_pool(rank.kv_cache.window_pool, [t.window_blocks[t.first_window_block :] for t in tables])

    @staticmethod
    def _deliver(updates):
        for processor, result in updates:
            processor.on_result(result)


def _check_pool(pool, tables):
    holders = collections.Counter(block for table in tables for block in table)
    cached = [block for tier in pool._cached for block in tier]
    assert sorted([*holders, *cached, *pool._free]) == list(range(pool.size))
    assert pool._ref_counts == [holders[block] for block in range(pool.size)]
    assert (pool.num_held, pool.num_cached) == (len(holders), len(cached))


class Stream:
    """One request sent through `submit`."""

    def __init__(self, engine, prompt, params, cancelled=None):
        self._deltas = queue.SimpleQueue()
        self.result = Result()
        self.cancel = engine.submit(prompt, params, self._deltas.put, cancelled).cancel

    def next(self):
        delta = self._deltas.get(timeout=120)  # only so that a failure ends
        self.result.extend(delta)
        return delta

    def whole(self):
        while not self.result.finish_reason:
            self.next()
        return self.result
