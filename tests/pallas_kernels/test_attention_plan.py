"""The planner and the schedule, which need no GPU."""

import collections
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import AttentionConfig, hopper_traversal, planner
from pallas_kernels.attention.hopper_traversal import Share
from pallas_kernels.attention.planner import MAX_SPLITS, Shape
from pallas_kernels.attention.schedule import TOKEN_COST, partition
from pallas_kernels.backend import H100, RTX_PRO_6000

DEVICES = pytest.mark.parametrize(("kernel", "gpu"), [("pallas", H100), ("triton", H100), ("triton", RTX_PRO_6000)])


MAX_TILES = 2**17


@functools.partial(jax.jit, static_argnames=("workers", "whole", "parts"))
def walk(counts, *, workers, whole, parts=1):
    """Runs the Hopper kernel's own traversal for each block in turn. A `whole` of None is a call without a schedule.

    Returns the merges; the consumers' segments; and the producer's tiles. Both logs are padded with -1.
    """
    sizes = {"window": 128, "key_block": 64, "workers": workers, "whole": whole or 0}
    schedule = None if whole is None else partition(counts, splits=MAX_SPLITS, **sizes)
    segments, tiles = (
        jax.new_ref(jnp.full((len(counts) + workers * parts, 7), -1)),
        jax.new_ref(jnp.full((MAX_TILES, 3), -1)),
    )
    lengths = jax.new_ref(jnp.zeros(2, jnp.int32))

    def append(log, which, *fields):
        log[lengths[which]] = jnp.stack(fields)
        lengths[which] += 1

    def run_block(block, _):
        worker, part = jnp.divmod(block, parts)
        with (
            mock.patch.multiple(hopper_traversal, worker_index=lambda: worker, part_index=lambda: part),
            mock.patch.multiple(Share, start_count=lambda _, token: counts[token], finish_count=lambda _, count: count),
        ):
            share = Share.load(schedule and schedule.shares, counts, tokens=len(counts), parts=parts, **sizes)
            share.for_each_segment(lambda segment: append(segments, 0, block, *segment))

            def visit(position):
                append(tiles, 1, block, *position)
                return share.next_tile(*position, counts[position[0]])

            def gather():
                jax.lax.while_loop(lambda position: share.holds(*position), visit, share.start())

            jax.lax.cond(share.has_work(), gather, lambda: None)

    jax.lax.fori_loop(0, workers * parts, run_block, None)
    return schedule and schedule.merges, segments[...], tiles[...]


@pytest.mark.parametrize(
    ("tokens", "workers", "whole"),
    [(1, 132, 0), (32, 188, 0), (128, 132, 0), (700, 188, 0), (380, 132, 264), (9, 4, None)],
)
def test_the_kernel_s_walk_covers_every_tile_once_and_evenly(tokens, workers, whole):
    rng = np.random.default_rng(tokens)
    one_long = np.r_[8192, np.zeros(tokens - 1)]
    for counts in (np.zeros(tokens), np.full(tokens, 512), one_long, *2 ** rng.uniform(0, 13, (4, tokens))):
        counts = counts.astype(np.int32)
        tiles = 2 + np.ceil(counts / 64).astype(int)
        merges, segments, gathered = jax.device_get(walk(counts, workers=workers, whole=whole))
        segments, gathered = segments[segments[:, 0] >= 0], gathered[gathered[:, 0] >= 0].tolist()
        assert sorted(visit[1:] for visit in gathered) == [[t, i] for t in range(tokens) for i in range(tiles[t])]

        # The consumers must take the tiles in the order in which the producer supplies them.
        supplied, slots, steps, load = iter(gathered), collections.defaultdict(list), [0] * workers, [0] * workers
        for worker, token, first_step, size, has_sink, is_whole, slot in segments.tolist():
            taken = [next(supplied) for _ in range(size)]
            assert size > 0 and all(visit[:2] == [worker, token] for visit in taken)
            assert (first_step, has_sink, is_whole) == (steps[worker], taken[0][2] == 0, size == tiles[token])
            steps[worker] += size
            load[worker] += size * (token >= (whole or 0))
            if not is_whole:
                slots[token].append(slot)
        assert next(supplied, None) is None
        if whole is None:
            assert not slots
            continue

        assert [(t, list(range(slot, slot + parts))) for t, slot, parts in merges if parts] == list(slots.items())
        used = [slot for token_slots in slots.values() for slot in token_slots]
        assert len(set(used)) == len(used) and all(0 <= slot < 2 * workers for slot in used)
        even = max(np.ceil((tiles[whole:] + TOKEN_COST).sum() / workers), np.ceil(tiles[whole:].max() / MAX_SPLITS))
        assert max(load) <= even + 2


def test_a_cluster_covers_its_token_s_tiles_and_gives_every_block_one():
    counts, parts = np.int32([512, 0, 65, 257]), 4
    _, segments, gathered = jax.device_get(walk(counts, workers=len(counts), whole=None, parts=parts))
    for block in range(len(counts) * parts):
        token, part = divmod(block, parts)
        tiles = range(part, max(2 + -(-counts[token] // 64), parts), parts)
        assert gathered[gathered[:, 0] == block, 1:].tolist() == [[token, tile] for tile in tiles]
        assert segments[segments[:, 0] == block, 1:5].tolist() == [[token, 0, len(tiles), part == 0]]


def test_small_batches_get_the_largest_clusters_that_all_run_at_once():
    expected = {
        Shape(1): (16, 10),
        Shape(3): (32, 10),
        Shape(10): (32, 5),
        Shape(16): (64, 5),
        Shape(32): (64, 3),  # an H100 holds fewer than 32 clusters of 4
        Shape(66): (64, 2),
        Shape(67): (64, 1),
        Shape(1, compressed=8192): (64, 1),
        Shape(1, heads=8): (8, 10),
        Shape(1, heads=20): (24, 10),
        Shape(1, heads=128, compressed=1024): (32, 9),
    }
    assert {shape: planner.hopper_blocks(AttentionConfig(MAX_SPLITS), shape, H100) for shape in expected} == expected
    assert planner.hopper_blocks(AttentionConfig(splits=1), Shape(1), H100) == (64, 1)


@DEVICES
def test_no_batch_waits_long_for_a_last_wave(kernel, gpu):
    for tokens in range(1, 513):
        shape = Shape(tokens)
        config = planner.choose(kernel, shape, gpu)
        fit = planner.occupancy(kernel, config, shape, gpu)
        assert fit.keys_per_worker * (1 - fit.wave_fill) < 7 * 64, (tokens, config)
        assert fit.warps_per_sm >= 8
        assert kernel == "pallas" or planner.shared_memory(config, 512) <= gpu.shared_memory


@DEVICES
def test_cuts_tokens_only_where_it_can_pay(kernel, gpu):
    workers = planner.occupancy(kernel, planner.choose(kernel, Shape(1), gpu), Shape(1), gpu).workers
    cut = [Shape(1), Shape(workers // 2), Shape(workers + 1), Shape(workers, compressed=8192)]
    whole = [Shape(workers), Shape(2 * workers), Shape(32 * workers - 1), Shape(1, compressed=0)]
    assert [planner.choose(kernel, shape, gpu).splits > 1 for shape in cut + whole] == [True] * 4 + [False] * 4


def test_pools_are_expanded_only_if_their_rows_are_surely_read_often():
    assert planner.rows_are_shared(Shape(4096), rows=2 * 4096)
    assert not planner.rows_are_shared(Shape(4096), rows=2**20)
    assert not planner.rows_are_shared(Shape(4096, compressed=8192), rows=2**18)


def test_bad_configs_are_refused():
    for field, value in [("splits", 0), ("key_block", 48), ("head_block", 8), ("warps", -4)]:
        with pytest.raises(ValueError, match=f"{field}={value}"):
            AttentionConfig(**{field: value})
