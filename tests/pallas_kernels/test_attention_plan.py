"""The planner and the schedule, which need no GPU."""

import collections

import numpy as np
import pytest

from pallas_kernels.attention import AttentionConfig, planner
from pallas_kernels.attention.planner import MAX_SPLITS, Shape
from pallas_kernels.attention.schedule import TOKEN_COST, partition
from pallas_kernels.backend import H100, RTX_PRO_6000

DEVICES = pytest.mark.parametrize(("kernel", "gpu"), [("pallas", H100), ("triton", H100), ("triton", RTX_PRO_6000)])


def walk(schedule, tiles):
    """What the kernels do with the shares: (worker, token, first tile, stop, slot or None if whole)."""
    for worker, (first, first_tile, last, stop_tile, owner) in enumerate(np.asarray(schedule.shares).tolist()):
        for token in [*range(worker, schedule.whole, len(schedule.shares)), *range(first, last + 1)]:
            start = first_tile if token == first else 0
            stop = min(tiles[token], stop_tile) if token == last else tiles[token]
            slot = None if stop - start == tiles[token] else worker + (owner if start else worker)
            yield worker, token, start, stop, slot


@pytest.mark.parametrize("workers", [132, 188])
@pytest.mark.parametrize(("tokens", "waves"), [(1, 0), (32, 0), (128, 0), (700, 0), (380, 2)])
def test_schedule_covers_every_tile_once_and_evenly(tokens, waves, workers):
    rng = np.random.default_rng(tokens)
    one_long = np.r_[8192, np.zeros(tokens - 1)]
    for counts in (np.zeros(tokens), np.full(tokens, 512), one_long, 2 ** rng.uniform(0, 13, tokens)):
        counts = counts.astype(np.int32)
        tiles = 2 + -(-counts // 64)
        schedule = partition(counts, window=128, key_block=64, workers=workers, splits=MAX_SPLITS, whole=waves * workers)
        visits, slots, load = collections.defaultdict(list), collections.defaultdict(list), np.zeros(workers)
        for worker, token, start, stop, slot in walk(schedule, tiles):
            assert start < stop
            visits[token] += range(start, stop)
            load[worker] += (stop - start) * (token >= schedule.whole)
            if slot is not None:
                slots[token].append(slot)
        assert visits == {token: list(range(tiles[token])) for token in range(tokens)}
        merges = [(t, list(range(slot, slot + parts))) for t, slot, parts in np.asarray(schedule.merges) if parts]
        assert merges == list(slots.items())
        used = [slot for token_slots in slots.values() for slot in token_slots]
        assert len(set(used)) == len(used) and all(0 <= slot < 2 * workers for slot in used)
        tiles = tiles[schedule.whole :]
        even = max(np.ceil((tiles + TOKEN_COST).sum() / workers), np.ceil(tiles.max() / MAX_SPLITS))
        assert load.max() <= even + 2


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
