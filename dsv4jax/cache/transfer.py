"""Reads and writes whole units of the KV cache, and copies them between DP ranks.

A unit is a page, a window block, or a slot's compressor state. It owns the same few rows in every layer of several
arrays, and a tree of `Extent`s says which. `read` turns units into flat words, whatever the arrays' types, and `write`
puts them back bit for bit. `copy` joins the two with one collective.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, UInt32

from dsv4jax.cache.cache import Cache
from dsv4jax.config import Config
from dsv4jax.config.layers import CacheGroup
from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.parallel.mesh import EXPERT
from pallas_kernels.pools import Layer

type Extents = Any  # a tree that has an `Extent` in place of each array

_WORD_BYTES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Extent:
    """The rows that a unit owns in an array of the shape [layers, rows, width].

    Attributes:
        rows: How many each unit owns, or 0 if the array is no part of this kind of unit.
        first_row: Where unit 0 begins. The others follow in order.
        layer: The one layer that is meant, or None for all.
    """

    rows: int = 0
    first_row: int = 0
    layer: Layer | None = None


class Lanes(NamedTuple):
    """One rank's side of a copy. A lane carries one unit from one rank to any of the others.

    Attributes:
        sources: The unit that this rank sends in each lane, or -1. At most one rank sends in a lane.
        targets: The unit in which it stores what each lane carries, or -1.
        slots: The request slot that the target belongs to.
        positions: The target's first position in that request.
    """

    sources: Int32[Array, "lanes"]
    targets: Int32[Array, "lanes"]
    slots: Int32[Array, "lanes"]
    positions: Int32[Array, "lanes"]


def same_extent(arrays: Any, extent: Extent) -> Extents:
    """Returns the extents of a unit that owns the same rows in all of `arrays`."""
    return jax.tree.map(lambda _: extent, arrays)


def page_extents(config: Config, cache: Cache, tokens: int = PAGE_TOKENS) -> Extents:
    """Returns the extents of a page. With fewer `tokens`, each page counts as several consecutive units."""
    return _cache_extents(config, cache, entries=lambda group: Extent(tokens // group.ratio))


def window_block_extents(config: Config, cache: Cache) -> Extents:
    """Returns the extents of a window block: its keys, and the compressor state that crosses its end."""
    return _cache_extents(
        config,
        cache,
        window=Extent(WINDOW_BLOCK_TOKENS),
        state=lambda group: Extent(group.carried_rows, first_row=cache.first_carried_row(group)),
    )


def slot_extents(config: Config, cache: Cache) -> Extents:
    """Returns the extents of a slot's unfinished compressor groups. A request has none at the end of a window block."""
    return _cache_extents(config, cache, state=lambda group: Extent(group.ring_rows))


def read(arrays: Any, extents: Extents, units: Int32[Array, "n"]) -> UInt32[Array, "n words"]:
    """Returns the contents of each unit. A unit of -1 gives zeros, and so does one that owns no rows."""
    pieces = []
    for array, extent in zip(jax.tree.leaves(arrays), jax.tree.leaves(extents), strict=True):
        if extent.rows:
            values = array[_index(array, extent, jnp.maximum(units, 0))].reshape(len(units), -1)
            padding = -values.shape[1] % (_WORD_BYTES // array.dtype.itemsize)
            pieces.append(jnp.pad(values, [(0, 0), (0, padding)]).view(jnp.uint32))
    if not pieces:
        return jnp.zeros((len(units), 1), jnp.uint32)
    return jnp.where(units[:, None] >= 0, jnp.concatenate(pieces, axis=1), 0)


def write[T](arrays: T, extents: Extents, units: Int32[Array, "n"], contents: UInt32[Array, "n words"]) -> T:
    """Returns the arrays with what `read` gave stored in these units. A unit of -1 stores nothing."""
    leaves, structure = jax.tree.flatten(arrays)
    first_word = 0
    for number, (array, extent) in enumerate(zip(leaves, jax.tree.leaves(extents), strict=True)):
        if extent.rows:
            layers, rows = _index(array, extent, units)
            rows = jnp.where(units[:, None, None] < 0, array.shape[1], rows)
            shape = (len(layers), extent.rows, array.shape[2])
            words = cdiv(math.prod(shape) * array.dtype.itemsize, _WORD_BYTES)
            values = contents[:, first_word : first_word + words].view(array.dtype)[:, : math.prod(shape)]
            leaves[number] = array.at[layers, rows].set(values.reshape(len(units), *shape), mode="drop")
            first_word += words
    return jax.tree.unflatten(structure, leaves)


def copy[T](arrays: T, *kinds: tuple[Extents, Lanes]) -> T:
    """Copies units between the DP ranks, inside `shard_map`. One all-reduce carries all lanes of all these kinds.

    The ranks that do not send in a lane add zeros, so the sum of the words is exact. Unlike an all-gather, this costs
    the same whether one rank sends everything or each sends its share.
    """
    sent = [read(arrays, extents, lanes.sources) for extents, lanes in kinds]
    received = lax.psum(jnp.concatenate([contents.ravel() for contents in sent]), EXPERT)
    if lax.axis_size(EXPERT) == 1:  # A rank that is timed alone must not fuse the reads into the writes.
        received = lax.optimization_barrier(received)
    for (extents, lanes), contents in zip(kinds, sent, strict=True):
        arrays = write(arrays, extents, lanes.targets, received[: contents.size].reshape(contents.shape))
        received = received[contents.size :]
    return arrays


def enter_pages(cache: Cache, lanes: Lanes, tokens: int = PAGE_TOKENS) -> Cache:
    """Enters the pages that the lanes write to in their slots' tables. `tokens` is as in `page_extents`."""
    pages = lanes.targets // (PAGE_TOKENS // tokens)
    return dataclasses.replace(cache, page_table=_enter(cache.page_table, lanes, PAGE_TOKENS, pages))


def enter_window_blocks(cache: Cache, lanes: Lanes) -> Cache:
    """Enters the window blocks that the lanes write to in their slots' tables."""
    table = _enter(cache.window_table, lanes, WINDOW_BLOCK_TOKENS, lanes.targets)
    return dataclasses.replace(cache, window_table=table)


def _enter(table: Int32[Array, "slots entries"], lanes: Lanes, tokens_per_entry: int, ids: Array) -> Array:
    slots = jnp.where(lanes.targets < 0, len(table), lanes.slots)
    return table.at[slots, lanes.positions // tokens_per_entry].set(ids, mode="drop")


def _cache_extents(
    config: Config,
    cache: Cache,
    *,
    window: Extent | None = None,
    entries: Callable[[CacheGroup], Extent] = lambda _: Extent(),
    state: Callable[[CacheGroup], Extent] = lambda _: Extent(),
) -> Extents:
    """Sorts the cache's arrays into three kinds by where they are, so that a new array needs no mention here.

    Those of a cache group lie in pages, all but its state. Every other array but the tables has the window's rows.
    """
    compressed = {}
    for ratio, group in config.cache_groups.items():
        arrays = cache.compressed[ratio]
        paged = same_extent(arrays, entries(group))
        compressed[ratio] = dataclasses.replace(paged, state=same_extent(arrays.state, state(group)))
    others = same_extent(cache, window or Extent())
    return dataclasses.replace(others, page_table=Extent(), window_table=Extent(), compressed=compressed)


def _index(array: Array, extent: Extent, units: Array) -> tuple[Int32[Array, "layers 1"], Int32[Array, "n 1 rows"]]:
    """Returns the units' layers and rows. Indexing both leading axes spares XLA a transpose of the whole array."""
    layers = jnp.arange(len(array)) if extent.layer is None else jnp.reshape(extent.layer, 1)
    rows = extent.first_row + units[:, None, None] * extent.rows + jnp.arange(extent.rows)
    return layers[:, None], rows
