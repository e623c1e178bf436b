"""Random traffic, down to the smallest legal pools, keeps the scheduler's books and every request's answer."""

import dataclasses
import random

import numpy as np
import pytest

from dsv4jax.engine.buckets import context_parallel_buckets, token_buckets
from dsv4jax.engine.scheduler.routing_order import RoutingAwareOrder
from dsv4jax.engine.scheduler.step_size import PrefillDelay
from tests.support.rig import Rig, ids, smallest_limits


def random_rig(seed, rng):
    """The features go by the seed, so that each is sure to be on in some runs and to meet the others."""
    chunk_size = [3, 64, 127, 129, 300, 1024, 300][seed % 7]
    limits = smallest_limits(
        slots=rng.choice([1, 3, 6]),
        chunk_size=chunk_size,
        max_context=600 if chunk_size == 3 else rng.choice([700, 1024, 1500]),
        window=rng.choice([4, 128, 130, 300]),
        devices=rng.choice([1, 3]),
        draft_tokens=rng.choice([1, 3, 8]) if seed % 3 == 0 else 0,
    )
    if seed % 2:
        limits = dataclasses.replace(limits, pages=limits.pages * 2, window_blocks=limits.window_blocks + 4)
    if seed % 4 < 2:
        limits = dataclasses.replace(limits, token_buckets=tuple(token_buckets(chunk_size, on_gpu=True)))
    order = RoutingAwareOrder(lambda tokens: np.eye(2)[tokens[-1] % 2]) if seed % 5 == 0 else None
    return Rig(limits, prefix_cache=seed % 8 != 7, admission_order=order)


def random_context_parallel_rig(seed, rng):
    chunk_size = [128, 131, 300, 600, 1024][seed % 5]
    limits = smallest_limits(
        slots=rng.choice([1, 3, 6]),
        chunk_size=chunk_size,
        max_context=rng.choice([1024, 1500, 3000]),
        window=rng.choice([4, 128, 129, 300]),
        devices=rng.choice([2, 3, 8]),
        draft_tokens=rng.choice([1, 3, 8]) if seed % 3 == 0 else 0,
    )
    limits = dataclasses.replace(
        limits,
        context_parallel_buckets=tuple(context_parallel_buckets(chunk_size, on_gpu=True, slots=limits.slots)),
        pages=limits.pages * (1 + 2 * (seed % 2)),
        window_blocks=limits.window_blocks + rng.choice([2, 30]) * (seed % 4 > 0),
    )
    delay = PrefillDelay(300, lambda tokens, context: tokens) if seed % 7 == 1 else None
    return Rig(limits, prefix_cache=seed % 8 != 7, prefill_delay=delay)


def send(rig, rng, requests, lengths):
    """Most prompts begin with part of an earlier request's prompt and output."""
    context = rig.runner.limits.max_context
    stem = []
    if requests and rng.random() < 0.7:
        earlier = rng.choice(requests)
        stem = (earlier.prompt + earlier.result.token_ids)[: rng.choice([255, 256, 257, 515, context])]
    prompt = (stem + ids(rng.choice(lengths), rng.random()))[: context - 1] or [5]
    max_tokens = min(rng.choice([0, 1, 2, 12, 40, 140]), context - len(prompt))
    request = rig.add(
        prompt,
        max_tokens,
        prompt_logprobs=rng.choice([None, None, None, 0]),
        min_tokens=min(rng.choice([0, 0, 1, 9, 30]), max_tokens),
        priority=rng.choice([0, 0, -1, 1]),
    )
    requests.append(request)


@pytest.mark.parametrize("seed", range(28))
def test_random_traffic_keeps_the_books_and_the_answers(seed):
    rng = random.Random(seed)
    run_random_traffic(random_rig(seed, rng), rng, lengths=[0, 1, 30, 250, 500])


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(i, marks=pytest.mark.extra) for i in range(16, 200))])
def test_split_prompts_read_only_what_was_written_and_give_back_every_page(seed):
    rng = random.Random(seed)
    rig = random_context_parallel_rig(seed, rng)
    run_random_traffic(rig, rng, lengths=[0, 1, 129, 500, 900, 2500])
    assert seed >= 16 or any(span.owner for step in rig.runner.steps for span in step), "no prompt was split"


def run_random_traffic(rig, rng, lengths):
    requests = []
    for _ in range(60):
        action = rng.random()
        if action < 0.42:
            send(rig, rng, requests, lengths)
        elif action < 0.45:  # these all need another page at about the same time
            requests += [rig.add(ids(250, rng.random()), 12) for _ in range(3)]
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
    assert not rig.scheduler._queue._inflight_prefixes
    for request in requests:
        assert request.result.finish_reason in ("length", "abort")
        request.check()
