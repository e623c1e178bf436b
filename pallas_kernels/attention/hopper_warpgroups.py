"""The three roles of the Hopper attention kernel's warpgroups: gather, softmax and accumulate.

`hopper` describes the pipeline that they form. A block numbers its tiles from 0 across all its tokens, and tile number
`step` uses stage `step % STAGES` of shared memory. Logits are in base 2 throughout, to use the `ex2` instruction.

The order of statements here is the order of the instructions, and it is chosen to hide the latency of loads.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import hopper_gather as gather
from pallas_kernels.attention import hopper_gather_v41, hopper_merge
from pallas_kernels.attention import hopper_ptx as ptx
from pallas_kernels.attention.hopper_ptx import BY_HEAD, BY_KEY, HELD, PANEL, Ref
from pallas_kernels.attention.hopper_refs import HEADS, STAGES, TILE, WIDTH, Inputs, Outputs, Shared
from pallas_kernels.attention.hopper_traversal import Segment, Share
from pallas_kernels.pools import RowFormat

_LOG2E = math.log2(math.e)
_RUNS_BEFORE_LOAD = 5  # of V4's high half; expanding these frees registers for the next tile's low half


class _Cursor(NamedTuple):
    """A tile whose indices the gather has started to load."""

    token: Array
    tile: Array
    key_count: Array | None  # the token's compressed keys, from `Share.start_count`
    source: gather.Source


def _block_heads(heads: int) -> Any:
    return pl.ds(lax.axis_index("head_block") * heads, heads)


def _load_held(inputs: Inputs, shared: Shared, token: Array, *, panel: int | Array, heads: int) -> None:
    source = inputs.q.at[token, _block_heads(heads), pl.ds(panel * PANEL, PANEL)]
    plgpu.copy_gmem_to_smem(source, shared.transit.at[panel, :heads], shared.held_ready)


def _stage(step: Array) -> Array:
    return step & (STAGES - 1)


def _broadcast_by_head(x: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(x, (HEADS, columns), [0])


def gather_tiles(inputs: Inputs, shared: Shared, share: Share, *, window_format: RowFormat) -> None:
    """The producer: fills each stage with a tile of keys in bf16.

    Its loads run two tiles ahead. While it expands one packed tile, the next tile's rows are in flight, and so are
    the indices of the tile after that. It fills a stage's low half while the accumulators still read the high one.
    Rows that are in bf16 already need only a copy.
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
        return _Cursor(token, tile, share.start_count(token), gather.Source(in_window, rows))

    def position_after(cursor: _Cursor) -> tuple[Array, Array]:
        return share.next_tile(cursor.token, cursor.tile, share.finish_count(cursor.key_count))

    def has_tile(carry: tuple[Any, ...]) -> Array:
        current = carry[1]
        return share.holds(current.token, current.tile)

    def wait_until_free(barriers: Ref, step: Array) -> None:
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(barriers.at[_stage(step)]))

    def copy_bf16_tile(carry: tuple[Array, _Cursor]) -> tuple[Array, _Cursor]:
        step, current = carry
        stage = _stage(step)
        following = load_indices(*position_after(current))
        wait_until_free(shared.stage_free, step)
        gather.copy_expanded(pools, current.source, tile=shared.tiles.at[stage], tile_rows=shared.rows.at[stage])
        gather.wait_for_copies()
        plgpu.barrier_arrive(shared.tile_ready.at[stage])
        return step + 1, following

    def expand_packed_tile(carry: tuple[Array, _Cursor, _Cursor, Array]) -> tuple[Array, _Cursor, _Cursor, Array]:
        step, current, following, low_half = carry
        stage = _stage(step)
        tile = shared.tiles.at[stage]
        after_following = load_indices(*position_after(following))
        wait_until_free(shared.low_free, step)
        packed.expand_low(pools, current.source, low_half, tile=tile)
        if packed is gather:
            wait_until_free(shared.stage_free, step)
            gather.copy_rotary(pools, current.source, tile=tile, tile_rows=shared.rows.at[stage])
            high_half = gather.take_high(shared.staging)
            gather.expand_high(high_half, range(_RUNS_BEFORE_LOAD), tile=tile)
            following_low_half = gather.load_low(pools, following.source)
            gather.expand_high(high_half, range(_RUNS_BEFORE_LOAD, gather.RUNS), tile=tile)
        else:
            following_low_half = hopper_gather_v41.load_low(pools, following.source)
            wait_until_free(shared.stage_free, step)
            hopper_gather_v41.copy_rotary(pools, current.source, tile=tile, tile_rows=shared.rows.at[stage])
            hopper_gather_v41.expand_high(current.source, shared.staging, tile=tile)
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


def softmax(inputs: Inputs, shared: Shared, share: Share, *, outputs: Outputs, heads: int, eps: float | None) -> None:
    """The first consumer: multiplies the query by each tile, and runs the online softmax over the logits.

    With fewer than 64 `heads`, the other rows compute on whatever shared memory holds, and nothing reads them.
    """

    def load_q(token: Array) -> None:
        plgpu.copy_gmem_to_smem(inputs.q.at[token, _block_heads(heads), HELD:], shared.q.at[:heads], shared.q_ready)

    @pl.when(share.has_work())
    def _() -> None:
        first_token, _ = share.start()
        for panel in range(HELD // PANEL):
            _load_held(inputs, shared, first_token, panel=panel, heads=heads)
        load_q(first_token)

    block_sinks = inputs.sinks.at[inputs.window.layer[0], _block_heads(heads)]

    @share.for_each_segment
    def _(segment: Segment) -> None:
        next_token, _ = share.next_token(segment.token)
        has_next_token = next_token <= share.last_token
        scale = plgpu.layout_cast(jnp.full((HEADS,), WIDTH**-0.5 * _LOG2E, jnp.float32), BY_HEAD)
        sink = ptx.load_by_head(block_sinks)
        angles = None if inputs.rotation is None else ptx.load_angles(inputs.rotation.at[segment.token])
        plgpu.barrier_wait(shared.held_ready)
        held = ptx.hold_query(shared.transit)
        pl.when(segment.first_step > 0)(lambda: plgpu.barrier_arrive(shared.held_taken))
        plgpu.barrier_wait(shared.q_ready)
        if angles is not None:
            if eps is not None:  # the query's RMS norm is one factor for each head, so it joins the logits' scale
                scale *= lax.rsqrt(ptx.sum_of_squares(held, shared.q) * (1 / WIDTH) + eps)
                scale = jnp.where(scale > 0, scale, 1.0)  # a padding token's query may be NaN
            ptx.rotate(shared.q, angles)  # in place
            plgpu.commit_smem()
        if heads % 16:  # a warp's 16 rows raise their maxima together, so unused ones would sway the others' rounding
            scale = ptx.zero_past(scale, heads)
        pl.when(has_next_token)(lambda: ptx.prefetch(inputs.q.at[next_token, _block_heads(heads)]))

        def add_tile(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row_max, thread_sums = carry
            stage = _stage(segment.first_step + i)
            plgpu.barrier_wait(shared.tile_ready.at[stage])
            ptx.fence()
            logits = ptx.start_logits(held, shared.q, shared.tiles.at[stage])
            needs_mask = ptx.any_missing(shared.rows.at[stage])
            logits = ptx.finish_product(logits)

            @pl.when(has_next_token & (i == segment.tiles - 1))
            def _() -> None:
                ptx.sync_warpgroup()  # every warp is done with the old query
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

        row_max = jnp.maximum(sink * _LOG2E, -1e30)  # stays finite when a tile has no key
        # A row has eight sums, two in each of its threads, which are added up only after the last tile.
        sink_share = jnp.exp2(sink * _LOG2E - row_max) * jnp.where(segment.has_sink, 1 / 8, 0.0)
        thread_sums = _broadcast_by_head(sink_share, 8)
        row_max, thread_sums = lax.fori_loop(0, segment.tiles, add_tile, (row_max, thread_sums))
        row_sum = thread_sums.sum(axis=1)
        last_stage = _stage(segment.first_step + segment.tiles - 1)
        shared.inverse_row_sum[last_stage] = jnp.where(row_sum == 0, 0.0, 1 / row_sum)
        if share.parts > 1:
            shared.lse[...] = row_max + jnp.log2(row_sum)
        plgpu.barrier_arrive(shared.row_sum_ready.at[last_stage])
        if outputs.partial_lse is not None:
            slot = outputs.partial_lse.at[segment.slot, _block_heads(heads)]
            pl.when(~segment.is_whole)(lambda: ptx.store_by_head(slot, row_max + jnp.log2(row_sum)))


def accumulate(inputs: Inputs, shared: Shared, share: Share, *, outputs: Outputs, heads: int, half: Array) -> None:
    """The last consumers: each sums the probabilities times its `half` of the channels, and stores the result.

    Each owns a panel of `transit`. It fetches the next query's held channels there, and once the softmax has taken
    them, it sends its result out through the same panel. So the end of a token keeps no stage from the gather.
    """

    def result_panel(acc: Array, inverse_row_sum: Array, token: Array, i: int) -> Array:
        panel = acc[:, i * PANEL : (i + 1) * PANEL]
        if inputs.rotation is not None and i == 1:  # the rotary channels end the second half
            panel = ptx.rotate_back(panel, inputs.rotation.at[token], where=half)
        return (panel * _broadcast_by_head(inverse_row_sum, PANEL)).astype(jnp.bfloat16)

    @share.for_each_segment
    def _(segment: Segment) -> None:
        next_token, _ = share.next_token(segment.token)
        has_next_token = next_token <= share.last_token

        def add_tile(i: Array, acc: Array) -> Array:
            stage = _stage(segment.first_step + i)
            plgpu.barrier_wait(shared.probs_ready.at[stage])
            rescale = plgpu.load(shared.rescale.at[stage], layout=BY_HEAD, optimized=False)
            ptx.fence()
            panels = shared.tiles.at[stage, pl.ds(2 * half, 2)]
            acc = ptx.start_values(ptx.rescale(acc, rescale), shared.probs.at[stage], panels)
            plgpu.barrier_arrive(shared.low_free.at[stage])
            acc = ptx.finish_product(acc)
            pl.when(i < segment.tiles - 1)(lambda: plgpu.barrier_arrive(shared.stage_free.at[stage]))

            @pl.when((i == 0) & (share.parts == 1))
            def _() -> None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the previous result has left `transit`
                pl.when(has_next_token)(lambda: _load_held(inputs, shared, next_token, panel=half, heads=heads))

            return acc

        zeros = plgpu.layout_cast(jnp.zeros((HEADS, 2 * PANEL), jnp.float32), plgpu.Layout.WGMMA)
        acc = lax.fori_loop(0, segment.tiles, add_tile, zeros)
        last_stage = _stage(segment.first_step + segment.tiles - 1)
        plgpu.barrier_wait(shared.row_sum_ready.at[last_stage])
        inverse_row_sum = plgpu.load(shared.inverse_row_sum.at[last_stage], layout=BY_HEAD, optimized=False)

        if share.parts > 1:  # the block has no other token, so its tiles are free
            ptx.sync_warpgroup()
            for i in range(2):
                shared.tiles[0, 2 * half + i] = result_panel(acc, inverse_row_sum, segment.token, i)
            out = outputs.out.at[segment.token, _block_heads(heads), pl.ds(2 * half * PANEL, 2 * PANEL)]
            hopper_merge.merge(shared.tiles.at[0, 2 * half], shared.lse, out, parts=share.parts)
            return

        plgpu.barrier_arrive(shared.stage_free.at[last_stage])
        pl.when(has_next_token)(lambda: plgpu.barrier_wait(shared.held_taken))
        for i in range(2):
            result = result_panel(acc, inverse_row_sum, segment.token, i)
            if i:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the first panel has left
            staged = shared.transit.at[half]
            staged[...] = result
            plgpu.commit_smem()
            place = (_block_heads(heads), pl.ds((2 * half + i) * PANEL, PANEL))
            plgpu.copy_smem_to_gmem(
                staged.at[:heads], outputs.out.at[segment.token, *place], predicate=segment.is_whole
            )
            if outputs.partial_out is not None:
                partial = outputs.partial_out.at[segment.slot, *place]
                plgpu.copy_smem_to_gmem(staged.at[:heads], partial, predicate=~segment.is_whole)

    if share.parts == 1:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
