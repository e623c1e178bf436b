"""Units of the KV cache move bit for bit, and together they are the whole cache."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import P

from dsv4jax.cache import transfer
from dsv4jax.cache.cache import Cache, Capacity
from dsv4jax.config import FLASH, FLASH_41
from dsv4jax.parallel.mesh import EXPERT

CAPACITY = Capacity(slots=2, pages=3, window_blocks=3, max_context=512)
V4 = FLASH.override({"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4]})


def random_cache(config, seed):
    """Every bit is random, so there are NaNs of all kinds. The tables are zeros."""
    shapes = jax.eval_shape(lambda: Cache.zeros(config, CAPACITY, "bfloat16", quantized=True, packed=True))
    rng = np.random.default_rng(seed)
    cache = jax.tree.map(
        lambda x: np.frombuffer(rng.bytes(x.size * x.dtype.itemsize), x.dtype).reshape(x.shape), shapes
    )
    return dataclasses.replace(cache, page_table=0 * cache.page_table, window_table=0 * cache.window_table)


def same_bits(a, b):
    return all(x.tobytes() == y.tobytes() for x, y in zip(*map(jax.tree.leaves, jax.device_get((a, b))), strict=True))


@pytest.mark.parametrize("config", [V4, FLASH_41], ids=["v4", "v41"])
def test_pages_window_blocks_and_slots_make_up_the_cache(config):
    @jax.jit
    def rebuild(source, target):
        sizes = []
        for kind, count in (
            (transfer.page_extents, CAPACITY.pages),
            (transfer.window_block_extents, CAPACITY.window_blocks),
            (transfer.slot_extents, CAPACITY.slots),
        ):
            extents, units = kind(config, source), np.arange(count)
            contents = transfer.read(source, extents, units)
            target = transfer.write(target, extents, units, contents)
            sizes.append(contents.nbytes)
        return target, sum(sizes)

    source = random_cache(config, 0)
    target, size = rebuild(source, random_cache(config, 1))
    assert same_bits(source, target)
    assert (
        size == sum(x.nbytes for x in jax.tree.leaves(source)) - source.page_table.nbytes - source.window_table.nbytes
    )


def test_a_lane_reaches_its_targets_and_changes_nothing_else():
    """Rank 0's half page 3 goes to ranks 1 and 2, and rank 2's window block 0 to rank 0."""
    caches = [random_cache(V4, rank) for rank in range(3)]
    pages = transfer.Lanes(
        *np.array([[[3, -1], [-1, -1], [-1, -1]], [[-1, -1], [5, -1], [1, -1]], [[1, 0]] * 3, [[384, 0]] * 3])
    )
    blocks = transfer.Lanes(*np.array([[[-1], [-1], [0]], [[2], [-1], [-1]], [[1]] * 3, [[128]] * 3]))

    def on_each_rank(*arguments):
        cache, pages, blocks = jax.tree.map(lambda x: x[0], arguments)
        cache = transfer.enter_window_blocks(transfer.enter_pages(cache, pages, 128), blocks)
        kinds = (transfer.page_extents(V4, cache, 128), pages), (transfer.window_block_extents(V4, cache), blocks)
        return jax.tree.map(lambda x: x[None], transfer.copy(cache, *kinds))

    mesh = jax.sharding.Mesh(jax.devices()[:3], EXPERT)
    program = jax.jit(jax.shard_map(on_each_rank, mesh=mesh, in_specs=P(EXPERT), out_specs=P(EXPERT), check_vma=False))
    got = program(jax.tree.map(lambda *x: np.stack(x), *caches), pages, blocks)

    expected = jax.tree.map(lambda *x: np.stack(x), *caches)
    for ratio, group in expected.compressed.items():
        rows = 128 // ratio
        for array in jax.tree.leaves((group.entries, group.index_keys)):
            array[1, :, 5 * rows : 6 * rows] = array[2, :, rows : 2 * rows] = array[0, :, 3 * rows : 4 * rows]
    for array in jax.tree.leaves(expected.window):
        array[0, :, 256:384] = array[2, :, :128]
    state = expected.compressed[4].state
    state[0, :, -4:] = state[2, :, -12:-8]
    expected.page_table[1, 1, 1] = expected.window_table[0, 1, 1] = 2
    assert same_bits(got, expected)
