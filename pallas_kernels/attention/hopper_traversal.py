"""How a block of the Hopper kernel walks through its share of a `Schedule`.

The kernel's warpgroups each walk the share on their own, and must agree on it: the gather goes tile by tile, and the
others go token by token. This is scalar JAX code, so with plain loads in the place of its two it also runs on a CPU.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import hopper_ptx as ptx
from pallas_kernels.attention.schedule import count_tiles


def worker_index() -> Array:
    """Returns the worker that this block belongs to."""
    return lax.axis_index("worker")


def part_index() -> Array:
    """Returns this block's place in its cluster."""
    return lax.axis_index("part")


class Segment(NamedTuple):
    """The tiles of one token that fall to this block."""

    token: Array
    first_step: Array  # how many tiles the block has been through before these
    tiles: Array
    has_sink: Array  # true of the segment with the token's first tile, so that the sink counts once
    is_whole: Array  # it has all the token's tiles, so its result is final
    slot: Array  # where its partial result goes otherwise


@dataclasses.dataclass(frozen=True, kw_only=True)
class Share:
    """This block's work: every `workers`-th token below `whole`, and then its span of `Schedule.shares`.

    Without a schedule, it is every `workers`-th token of the call. In a cluster, it is every `parts`-th tile of one
    token, and at least one: a tile past the token's last has no keys.
    """

    counts: Any  # a ref to each token's compressed keys, or None
    tokens: int
    window: int
    key_block: int
    workers: int
    whole: int
    parts: int  # the blocks of a cluster
    is_scheduled: bool
    # The columns of `Schedule.shares`.
    first_token: Array
    first_tile: Array
    last_token: Array
    stop_tile: Array
    first_worker: Array

    @classmethod
    def load(
        cls,
        shares: Any,
        counts: Any,
        *,
        tokens: int,
        window: int,
        key_block: int,
        workers: int,
        whole: int,
        parts: int = 1,
    ) -> Self:
        """Reads this block's row of `shares`, which is a ref to `Schedule.shares` or None."""
        worker = worker_index()
        if parts > 1:
            row = [worker, part_index(), worker, jnp.int32(2**30), worker]
        elif shares is None:
            row = [worker, jnp.int32(0), jnp.int32(tokens - 1), jnp.int32(2**30), worker]
        else:
            row = [shares[worker, column] for column in range(5)]
        first_token, first_tile, last_token, stop_tile, first_worker = row
        return cls(
            counts=counts,
            tokens=tokens,
            window=window,
            key_block=key_block,
            workers=workers,
            whole=whole,
            parts=parts,
            is_scheduled=shares is not None,
            first_token=first_token,
            first_tile=first_tile,
            last_token=last_token,
            stop_tile=stop_tile,
            first_worker=first_worker,
        )

    def start(self) -> tuple[Array, Array]:
        """Returns the block's first token, and its first tile of that token."""
        if self.whole:
            return worker_index(), jnp.int32(0)
        return self.first_token, self.first_tile

    def has_work(self) -> Array:
        """Says whether the block has any tile at all."""
        return self.start()[0] <= self.last_token

    def next_token(self, token: Array) -> tuple[Array, Array]:
        """Returns the token that follows `token`, and the block's first tile of it."""
        if not self.whole:
            stride = 1 if self.is_scheduled else self.workers
            return token + stride, jnp.int32(0)
        after_whole_token = jnp.where(token + self.workers < self.whole, token + self.workers, self.first_token)
        token = jnp.where(token < self.whole, after_whole_token, token + 1)
        return token, jnp.where(token == self.first_token, self.first_tile, 0)

    def next_tile(self, token: Array, tile: Array, count: Array) -> tuple[Array, Array]:
        """Returns the token and tile that follow this tile of `token`, which has `count` compressed keys."""
        is_last = tile + self.parts >= count_tiles(count, self.window, self.key_block)
        next_token, first_tile = self.next_token(token)
        return jnp.where(is_last, next_token, token), jnp.where(is_last, first_tile, tile + self.parts)

    def holds(self, token: Array, tile: Array) -> Array:
        """Says whether a position that `start` or `next_tile` returned is still within the share."""
        return (token < self.last_token) | ((token == self.last_token) & (tile < self.stop_tile))

    def start_count(self, token: Array) -> Array | None:
        """Starts loading how many compressed keys `token` has. Running ahead may pass the call's last token."""
        if self.counts is None:
            return None
        return ptx.start_load(self.counts.at[pl.ds(jnp.minimum(token, self.tokens - 1), 1)])

    def finish_count(self, loading: Array | None) -> Array:
        """Waits for `start_count`."""
        return jnp.int32(0) if loading is None else ptx.finish_load(loading)

    def for_each_segment(self, body: Callable[[Segment], None]) -> None:
        """Calls `body` in a loop over the block's tokens."""
        worker = worker_index()

        def visit(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            token, first_tile, step, count = carry
            all_tiles = count_tiles(self.finish_count(count), self.window, self.key_block)
            following = self.next_token(token)
            count = self.start_count(following[0])
            stop_tile = jnp.where(token == self.last_token, jnp.minimum(all_tiles, self.stop_tile), all_tiles)
            tiles = jnp.maximum(lax.div(stop_tile - first_tile + (self.parts - 1), self.parts), 1)
            slot = worker + jnp.where(first_tile == 0, worker, self.first_worker)
            body(Segment(token, step, tiles, has_sink=first_tile == 0, is_whole=tiles == all_tiles, slot=slot))
            return *following, step + tiles, count

        token, tile = self.start()
        first = (token, tile, jnp.int32(0), self.start_count(token))
        lax.while_loop(lambda carry: carry[0] <= self.last_token, visit, first)
