"""The three roles of the Hopper attention kernel's warpgroups: gather, softmax and accumulate.

`hopper` describes the pipeline that they form. A block numbers its tiles from 0 across all its tokens, and tile number
`step` uses stage `step % STAGES` of shared memory. Logits are in base 2 throughout, to use the `ex2` instruction.

The order of statements here is the order of the instructions, and it is chosen to hide the latency of loads.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import hopper_gather as gather
from pallas_kernels.attention import hopper_gather_v41
from pallas_kernels.attention import hopper_ptx as ptx
from pallas_kernels.attention.hopper_ptx import BY_HEAD, BY_KEY, PANEL, Ref
from pallas_kernels.attention.hopper_refs import HEADS, STAGES, TILE, WIDTH, Inputs, Outputs, Shared
from pallas_kernels.attention.hopper_traversal import Segment, Share
from pallas_kernels.pools import RowFormat

_LOG2E = math.log2(math.e)


class _Cursor(NamedTuple):
    """A tile whose indices the gather has started to load."""

    token: Array
    tile: Array
    key_count: Array | None  # the token's compressed keys, from `ptx.start_load`
    source: gather.Source


def _block_heads() -> Any:
    return pl.ds(lax.axis_index("head_block") * HEADS, HEADS)


def _stage(step: Array) -> Array:
    return step & (STAGES - 1)


def _broadcast_by_head(x: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(x, (HEADS, columns), [0])


def gather_tiles(inputs: Inputs, shared: Shared, share: Share, *, window_format: RowFormat) -> None:
    """The producer: fills each stage with a tile of keys in bf16.

    Its loads run two tiles ahead. While it expands one packed tile, the next tile's rows are in flight, and so are
    the indices of the tile after that. Rows that are in bf16 already need only a copy.
    """
    packed = gather if window_format == "fp8_bf16" else hopper_gather_v41
    key_sets = (inputs.window, inputs.compressed or inputs.window)
    pools = [ref.at[keys.layer[0]] for keys in key_sets for ref in (keys.data, keys.scales) if ref is not None]
    tokens, window_keys = inputs.window.indices.shape
    compressed_keys = key_sets[1].indices.shape[1]
    window_tiles = pl.cdiv(window_keys, TILE)

    def load_indices(token: Array, tile: Array) -> _Cursor:
        in_share = share.holds(token, tile)
        in_window = tile < window_tiles
        start = jnp.where(in_window, tile, tile - window_tiles) * TILE
        stop = jnp.where(in_share, jnp.where(in_window, window_keys, compressed_keys), 0)
        safe_token = jnp.minimum(token, tokens - 1)  # running ahead may pass the last token
        in_window = in_window.astype(jnp.int32)
        lists = [keys.indices.at[safe_token] for keys in key_sets]
        rows = gather.load_indices(lists, in_window, start=start, stop=stop)
        count = None if inputs.counts is None else ptx.start_load(inputs.counts.at[pl.ds(safe_token, 1)])
        return _Cursor(token, tile, count, gather.Source(in_window, rows))

    def position_after(cursor: _Cursor) -> tuple[Array, Array]:
        count = jnp.int32(0) if cursor.key_count is None else ptx.finish_load(cursor.key_count)
        return share.next_tile(cursor.token, cursor.tile, count)

    def has_tile(carry: tuple[Any, ...]) -> Array:
        current = carry[1]
        return share.holds(current.token, current.tile)

    def wait_until_free(step: Array, stage: Array) -> None:
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(shared.stage_free.at[stage]))

    def copy_bf16_tile(carry: tuple[Array, _Cursor]) -> tuple[Array, _Cursor]:
        step, current = carry
        stage = _stage(step)
        following = load_indices(*position_after(current))
        wait_until_free(step, stage)
        gather.copy_expanded(pools, current.source, tile=shared.tiles.at[stage], tile_rows=shared.rows.at[stage])
        gather.wait_for_copies()
        plgpu.barrier_arrive(shared.tile_ready.at[stage])
        return step + 1, following

    def expand_packed_tile(carry: tuple[Array, _Cursor, _Cursor, Array]) -> tuple[Array, _Cursor, _Cursor, Array]:
        step, current, following, low_half = carry
        stage = _stage(step)
        tile = shared.tiles.at[stage]
        wait_until_free(step, stage)
        packed.copy_rotary(pools, current.source, tile=tile, tile_rows=shared.rows.at[stage])
        position = position_after(following)
        packed.expand(tile, low_half, current.source, half=0)
        after_following = load_indices(*position)
        following_low_half = packed.load_low(pools, following.source)
        packed.expand(tile, packed.take_high(shared.staging, tile), current.source, half=1)
        gather.wait_for_copies()
        plgpu.barrier_arrive(shared.tile_ready.at[stage])

        @pl.when(share.holds(following.token, following.tile))
        def _() -> None:
            packed.stage_high(pools, following.source, shared.staging)

        return step + 1, following, after_following, following_low_half

    @pl.when(share.has_work())
    def _() -> None:
        first = load_indices(*share.start())
        if inputs.window.scales is None:
            lax.while_loop(has_tile, copy_bf16_tile, (jnp.int32(0), first))
            return
        position = position_after(first)
        packed.stage_high(pools, first.source, shared.staging)  # after `load_low`, it would wait for those loads
        low_half = packed.load_low(pools, first.source)
        second = load_indices(*position)
        lax.while_loop(has_tile, expand_packed_tile, (jnp.int32(0), first, second, low_half))


def softmax(inputs: Inputs, shared: Shared, share: Share, *, outputs: Outputs, eps: float | None) -> None:
    """The first consumer: multiplies the query by each tile, and runs the online softmax over the logits."""

    def load_q(token: Array) -> None:
        plgpu.copy_gmem_to_smem(inputs.q.at[token, _block_heads()], shared.q, shared.q_ready)

    pl.when(share.has_work())(lambda: load_q(share.start()[0]))
    block_sinks = inputs.sinks.at[inputs.window.layer[0], _block_heads()]
    sink = plgpu.load(block_sinks, layout=BY_HEAD, optimized=False) * _LOG2E

    @share.for_each_segment
    def _(segment: Segment) -> None:
        next_token, _ = share.next_token(segment.token)
        has_next_token = next_token <= share.last_token
        scale = plgpu.layout_cast(jnp.full((HEADS,), WIDTH**-0.5 * _LOG2E, jnp.float32), BY_HEAD)
        angles = None if inputs.rotation is None else ptx.load_angles(inputs.rotation.at[segment.token])
        plgpu.barrier_wait(shared.q_ready)
        if angles is not None:
            ptx.rotate(shared.q, angles, inverse=False)  # in place
            if eps is not None:  # the query's RMS norm is one factor for each head, so it joins the logits' scale
                scale *= lax.rsqrt(ptx.sum_of_squares(shared.q) * (1 / WIDTH) + eps)
                scale = jnp.where(scale > 0, scale, 1.0)  # a padding token's query may be NaN
            plgpu.commit_smem()
        pl.when(has_next_token)(lambda: ptx.prefetch(inputs.q.at[next_token, _block_heads()]))

        def add_tile(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row_max, thread_sums = carry
            stage = _stage(segment.first_step + i)
            plgpu.barrier_wait(shared.tile_ready.at[stage])
            needs_mask = ptx.any_missing(shared.rows.at[stage])
            ptx.fence()
            logits = ptx.logits(shared.q, shared.tiles.at[stage])

            @pl.when(has_next_token & (i == segment.tiles - 1))
            def _() -> None:
                plgpu.commit_smem()  # every warp is done with the old query
                load_q(next_token)

            def masked() -> Array:
                rows = plgpu.load(shared.rows.at[stage], layout=BY_KEY, optimized=False)
                return jnp.where(lax.broadcast_in_dim(rows, logits.shape, [1]) >= 0, logits, -jnp.inf)

            logits = lax.cond(needs_mask, masked, lambda: logits)
            new_max = ptx.update_row_max(row_max, logits, scale)
            rescale = jnp.exp2(row_max - new_max)
            probs = ptx.exponentials(logits, scale, -new_max)
            shared.rescale[stage] = rescale
            shared.probs[stage] = probs.astype(jnp.bfloat16)
            plgpu.barrier_arrive(shared.probs_ready.at[stage])
            thread_sums *= _broadcast_by_head(rescale, 8)
            for column in range(0, TILE, 8):
                thread_sums += probs[:, column : column + 8]
            return new_max, thread_sums

        # Each thread sums its own columns, and the threads of a row add up their sums only after the last tile.
        thread_sums = plgpu.layout_cast(jnp.zeros((HEADS, 8), jnp.float32), plgpu.Layout.WGMMA)
        row_max = jnp.maximum(sink, -1e30)  # stays finite when a tile has no key
        row_max, thread_sums = lax.fori_loop(0, segment.tiles, add_tile, (row_max, thread_sums))
        row_sum = thread_sums.sum(axis=1) + jnp.exp2(sink - row_max) * segment.has_sink.astype(jnp.float32)
        last_stage = _stage(segment.first_step + segment.tiles - 1)
        shared.inverse_row_sum[last_stage] = jnp.where(row_sum == 0, 0.0, 1 / row_sum)
        plgpu.barrier_arrive(shared.row_sum_ready.at[last_stage])
        partial_lse = outputs.partial_lse
        if partial_lse is not None:

            @pl.when(~segment.is_whole)
            def _() -> None:
                partial_lse[segment.slot, _block_heads()] = row_max + jnp.log2(row_sum)


def accumulate(inputs: Inputs, shared: Shared, share: Share, *, outputs: Outputs, half: Array) -> None:
    """The last consumers: each sums the probabilities times its `half` of the channels, and stores the result."""
    panel_count = WIDTH // PANEL // 2
    panels = [half * panel_count + i for i in range(panel_count)]

    @share.for_each_segment
    def _(segment: Segment) -> None:
        def add_tile(i: Array, accs: list[Array]) -> list[Array]:
            stage = _stage(segment.first_step + i)
            plgpu.barrier_wait(shared.probs_ready.at[stage])
            rescale = plgpu.load(shared.rescale.at[stage], layout=BY_HEAD, optimized=False)
            ptx.fence()

            def multiply(acc_refs: list[Ref]) -> None:
                for acc_ref, panel in zip(acc_refs, panels, strict=True):
                    plgpu.wgmma(acc_ref, shared.probs.at[stage], shared.tiles.at[stage, panel])

            accs = pl.run_state(multiply)([plgpu.ACC.init(ptx.rescale(acc, rescale)) for acc in accs])
            pl.when(i < segment.tiles - 1)(lambda: plgpu.barrier_arrive(shared.stage_free.at[stage]))
            return accs

        angles = None if inputs.rotation is None else ptx.load_angles(inputs.rotation.at[segment.token])
        zeros = plgpu.layout_cast(jnp.zeros((HEADS, PANEL), jnp.float32), plgpu.Layout.WGMMA)
        accs = lax.fori_loop(0, segment.tiles, add_tile, [zeros] * panel_count)

        # The epilogue stages the result for TMA in this warpgroup's half of the last tile, which is no longer read.
        last_stage = _stage(segment.first_step + segment.tiles - 1)
        plgpu.barrier_wait(shared.row_sum_ready.at[last_stage])
        inverse_row_sum = plgpu.load(shared.inverse_row_sum.at[last_stage], layout=BY_HEAD, optimized=False)
        plgpu.commit_smem()  # every warp is done with the tile
        for i, panel in enumerate(panels):
            result = shared.tiles.at[last_stage, panel]
            columns = pl.ds(panel * PANEL, PANEL)
            result[...] = (accs[i] * _broadcast_by_head(inverse_row_sum, PANEL)).astype(jnp.bfloat16)
            if angles is not None and i == panel_count - 1:  # the rotary channels end the second half
                pl.when(half == 1)(functools.partial(ptx.rotate, result, angles, inverse=True))
            plgpu.commit_smem()
            final = outputs.out.at[segment.token, _block_heads(), columns]
            plgpu.copy_smem_to_gmem(result, final, predicate=segment.is_whole)
            if outputs.partial_out is not None:
                partial = outputs.partial_out.at[segment.slot, _block_heads(), columns]
                plgpu.copy_smem_to_gmem(result, partial, predicate=~segment.is_whole)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(shared.stage_free.at[last_stage])
