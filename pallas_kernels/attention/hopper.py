"""Sparse attention for Hopper, in Pallas Mosaic GPU.

A block holds 64 heads and walks through its share of the key tiles. Its four warpgroups form a pipeline over two
slots of shared memory, so that the tensor cores work on one tile while another is fetched or goes through the softmax:

    gather: rows -> bf16 tile      score: tile -> softmax weights      accumulate (two): weights x tile -> output
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.attention import hopper_gather as gather
from pallas_kernels.attention import hopper_ptx as ptx
from pallas_kernels.attention.hopper_ptx import BY_HEAD, BY_KEY, SWIZZLED, Ref
from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.schedule import Schedule, count_tiles
from pallas_kernels.rotary import Rotation

HEADS, WIDTH, TILE, SLOTS = 64, 512, 64, 2
_LOG2E = math.log2(math.e)
_GATHER_REGISTERS, _SCORE_REGISTERS, _ACCUMULATE_REGISTERS = 112, 80, 160  # per thread; four warpgroups share 512


class _KeyRefs(NamedTuple):
    data: Ref
    scales: Ref
    layer: Ref
    indices: Ref


class _Inputs(NamedTuple):
    q: Ref
    window: _KeyRefs
    compressed: _KeyRefs | None
    counts: Ref | None
    sinks: Ref
    rotation: Ref | None
    shares: Ref | None


class _Shared(NamedTuple):
    q: Ref
    tiles: Ref
    weights: Ref
    staged: Ref  # the packed high half of the next tile
    rows: Ref  # of the pool, so that the softmax can mask -1
    shrink: Ref  # what a tile's maximum does to the sums before it
    inverse_total: Ref
    q_ready: Ref
    tile_ready: Ref
    weights_ready: Ref
    total_ready: Ref
    slot_free: Ref


class _Segment(NamedTuple):
    """The consecutive tiles of one token that fall to this block."""

    token: Array
    step: Array  # tiles that the block has been through before
    size: Array
    opens: Array  # it holds the token's first tile, and so the sink
    whole: Array
    part: Array  # where its result goes unless it is whole


class _Cursor(NamedTuple):
    token: Array
    tile: Array
    keys: Array | None  # the token's count of compressed keys, still being loaded
    source: gather.Source


@dataclasses.dataclass(frozen=True)
class _Share:
    """This block's work: every `workers`-th token up to `whole`, then its row of `Schedule.shares` if it has one."""

    inputs: _Inputs
    workers: int
    whole: int
    first_token: Array
    first_tile: Array
    last_token: Array
    stop_tile: Array
    owner: Array

    @classmethod
    def load(cls, inputs: _Inputs, workers: int, whole: int) -> "_Share":
        worker, last = lax.axis_index("worker"), jnp.int32(inputs.q.shape[0] - 1)
        if inputs.shares is not None:
            return cls(inputs, workers, whole, *(inputs.shares[worker, i] for i in range(5)))
        return cls(inputs, workers, 0, worker, jnp.int32(0), last, jnp.int32(2**30), worker)

    def start(self) -> tuple[Array, Array]:
        """The first token, and its first tile."""
        return (lax.axis_index("worker"), jnp.int32(0)) if self.whole else (self.first_token, self.first_tile)

    def after(self, token: Array) -> tuple[Array, Array]:
        """The next token, and its first tile."""
        if not self.whole:
            return token + (self.workers if self.inputs.shares is None else 1), jnp.int32(0)
        in_waves = jnp.where(token + self.workers < self.whole, token + self.workers, self.first_token)
        token = jnp.where(token < self.whole, in_waves, token + 1)
        return token, jnp.where(token == self.first_token, self.first_tile, 0)

    def tiles(self, token: Array) -> Array:
        counts, (tokens, window) = self.inputs.counts, self.inputs.window.indices.shape
        count = jnp.int32(0) if counts is None else counts[jnp.minimum(token, tokens - 1)]
        return count_tiles(count, window, TILE)

    def holds(self, token: Array, tile: Array) -> Array:
        return (token < self.last_token) | ((token == self.last_token) & (tile < self.stop_tile))

    def for_each_segment(self, body: Callable[[_Segment], None]) -> None:
        worker = lax.axis_index("worker")

        def visit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            token, start, step = carry
            tiles = self.tiles(token)
            size = jnp.where(token == self.last_token, jnp.minimum(tiles, self.stop_tile), tiles) - start
            part = worker + jnp.where(start == 0, worker, self.owner)
            body(_Segment(token, step, size, start == 0, size == tiles, part))
            return *self.after(token), step + size

        lax.while_loop(lambda c: c[0] <= self.last_token, visit, (*self.start(), jnp.int32(0)))


def _heads() -> Any:
    return pl.ds(lax.axis_index("head_block") * HEADS, HEADS)


def _slot(step: Array) -> Array:
    return step & (SLOTS - 1)


def _by_head(x: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(x, (HEADS, columns), [0])


def _gather(inputs: _Inputs, shared: _Shared, share: _Share) -> None:
    """While it expands one tile, the next one's rows and the indices of the one after that are on their way.

    Rows that are in bf16 already need only a copy.
    """
    key_sets = inputs.window, inputs.compressed or inputs.window
    pools = [ref.at[keys.layer[0]] for keys in key_sets for ref in (keys.data, keys.scales) if ref is not None]
    (tokens, window_keys), compressed_keys = inputs.window.indices.shape, key_sets[1].indices.shape[1]
    window_tiles = pl.cdiv(window_keys, TILE)

    def look_up(token: Array, tile: Array) -> _Cursor:
        live, in_window = share.holds(token, tile), tile < window_tiles
        start = jnp.where(in_window, tile, tile - window_tiles) * TILE
        stop = jnp.where(live, jnp.where(in_window, window_keys, compressed_keys), 0)
        row, in_window = jnp.minimum(token, tokens - 1), in_window.astype(jnp.int32)
        rows = gather.load_indices([keys.indices.at[row] for keys in key_sets], in_window, start, stop)
        count = None if inputs.counts is None else ptx.start_load(inputs.counts.at[pl.ds(row, 1)])
        return _Cursor(token, tile, count, gather.Source(in_window, rows))

    def advance(at: _Cursor) -> tuple[Array, Array]:
        count = jnp.int32(0) if at.keys is None else ptx.finish_load(at.keys)
        done = at.tile + 1 >= count_tiles(count, window_keys, TILE)
        token, tile = share.after(at.token)
        return jnp.where(done, token, at.token), jnp.where(done, tile, at.tile + 1)

    def copy(carry: tuple[Array, _Cursor]) -> tuple[Array, _Cursor]:
        step, current = carry
        slot, following = _slot(step), look_up(*advance(current))
        pl.when(step >= SLOTS)(lambda: plgpu.barrier_wait(shared.slot_free.at[slot]))
        gather.copy_expanded(pools, current.source, shared.tiles.at[slot], shared.rows.at[slot])
        gather.wait_for_copies()
        plgpu.barrier_arrive(shared.tile_ready.at[slot])
        return step + 1, following

    def fetch(carry: tuple[Array, _Cursor, _Cursor, Array]) -> tuple[Array, _Cursor, _Cursor, Array]:
        step, current, following, low = carry
        slot = _slot(step)
        tile = shared.tiles.at[slot]
        pl.when(step >= SLOTS)(lambda: plgpu.barrier_wait(shared.slot_free.at[slot]))
        gather.copy_rotary(pools, current.source, tile, shared.rows.at[slot])
        position = advance(following)
        gather.expand(tile, low, 0)
        after_that, low = look_up(*position), gather.load_low(pools, following.source)
        gather.expand(tile, gather.take_high(shared.staged), 1)
        gather.wait_for_copies()
        plgpu.barrier_arrive(shared.tile_ready.at[slot])
        more = share.holds(following.token, following.tile)
        pl.when(more)(lambda: gather.stage_high(pools, following.source, shared.staged))
        return step + 1, following, after_that, low

    @pl.when(share.start()[0] <= share.last_token)
    def _() -> None:
        first = look_up(*share.start())
        if inputs.window.scales is None:
            lax.while_loop(lambda carry: share.holds(carry[1].token, carry[1].tile), copy, (jnp.int32(0), first))
            return
        position = advance(first)
        gather.stage_high(pools, first.source, shared.staged)  # after `load_low`, it would wait for those loads
        low = gather.load_low(pools, first.source)
        start = jnp.int32(0), first, look_up(*position), low
        lax.while_loop(lambda carry: share.holds(carry[1].token, carry[1].tile), fetch, start)


def _score(inputs: _Inputs, shared: _Shared, share: _Share, log_totals: Ref | None, eps: float) -> None:
    def load_q(token: Array) -> None:
        plgpu.copy_gmem_to_smem(inputs.q.at[token, _heads()], shared.q, shared.q_ready)

    pl.when(share.start()[0] <= share.last_token)(lambda: load_q(share.start()[0]))
    sink = plgpu.load(inputs.sinks.at[inputs.window.layer[0], _heads()], layout=BY_HEAD, optimized=False) * _LOG2E

    @share.for_each_segment
    def _(segment: _Segment) -> None:
        next_token, _ = share.after(segment.token)
        more = next_token <= share.last_token
        scale = plgpu.layout_cast(jnp.full((HEADS,), WIDTH**-0.5 * _LOG2E, jnp.float32), BY_HEAD)
        angles = None if inputs.rotation is None else ptx.load_angles(inputs.rotation.at[segment.token])
        plgpu.barrier_wait(shared.q_ready)
        if angles is not None:
            ptx.rotate(shared.q, angles, inverse=False)
            scale *= lax.rsqrt(ptx.sum_of_squares(shared.q) * (1 / WIDTH) + eps)
            scale = jnp.where(scale > 0, scale, 1.0)  # a padding token's query may be NaN
            plgpu.commit_smem()
        pl.when(more)(lambda: ptx.prefetch(inputs.q.at[next_token, _heads()]))

        def add_tile(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            top, totals = carry
            slot = _slot(segment.step + i)
            plgpu.barrier_wait(shared.tile_ready.at[slot])
            missing = ptx.any_missing(shared.rows.at[slot])
            ptx.fence()
            logits = ptx.logits(shared.q, shared.tiles.at[slot])

            @pl.when(more & (i == segment.size - 1))
            def _() -> None:
                plgpu.commit_smem()  # every warp is done with the old query
                load_q(next_token)

            def masked() -> Array:
                rows = plgpu.load(shared.rows.at[slot], layout=BY_KEY, optimized=False)
                return jnp.where(lax.broadcast_in_dim(rows, logits.shape, [1]) >= 0, logits, -jnp.inf)

            logits = lax.cond(missing, masked, lambda: logits)
            new_top = ptx.raise_top(top, logits, scale)
            shrink, weights = jnp.exp2(top - new_top), ptx.exponentials(logits, scale, -new_top)
            shared.shrink[slot] = shrink
            shared.weights[slot] = weights.astype(jnp.bfloat16)
            plgpu.barrier_arrive(shared.weights_ready.at[slot])
            return new_top, sum((weights[:, k : k + 8] for k in range(0, TILE, 8)), totals * _by_head(shrink, 8))

        # Each thread sums its own columns, and a row's threads meet only at the end.
        totals = plgpu.layout_cast(jnp.zeros((HEADS, 8), jnp.float32), plgpu.Layout.WGMMA)
        top = jnp.maximum(sink, -1e30)  # stays finite when a tile has no key
        top, totals = lax.fori_loop(0, segment.size, add_tile, (top, totals))
        total = totals.sum(axis=1) + jnp.exp2(sink - top) * segment.opens.astype(jnp.float32)
        slot = _slot(segment.step + segment.size - 1)
        shared.inverse_total[slot] = jnp.where(total == 0, 0.0, 1 / total)
        plgpu.barrier_arrive(shared.total_ready.at[slot])
        if log_totals is not None:

            @pl.when(~segment.whole)
            def _() -> None:
                log_totals[segment.part, _heads()] = top + jnp.log2(total)


def _accumulate(inputs: _Inputs, shared: _Shared, share: _Share, half: Array, out: Ref, parts: Ref | None) -> None:
    count = WIDTH // ptx.PANEL // 2
    panels = [half * count + i for i in range(count)]

    @share.for_each_segment
    def _(segment: _Segment) -> None:
        def add_tile(i: Array, sums: list[Array]) -> list[Array]:
            slot = _slot(segment.step + i)
            plgpu.barrier_wait(shared.weights_ready.at[slot])
            shrink = plgpu.load(shared.shrink.at[slot], layout=BY_HEAD, optimized=False)
            ptx.fence()

            def products(accs: list[Ref]) -> None:
                for acc, panel in zip(accs, panels, strict=True):
                    plgpu.wgmma(acc, shared.weights.at[slot], shared.tiles.at[slot, panel])

            sums = pl.run_state(products)([plgpu.ACC.init(ptx.rescale(x, shrink)) for x in sums])
            pl.when(i < segment.size - 1)(lambda: plgpu.barrier_arrive(shared.slot_free.at[slot]))
            return sums

        angles = None if inputs.rotation is None else ptx.load_angles(inputs.rotation.at[segment.token])
        zeros = plgpu.layout_cast(jnp.zeros((HEADS, ptx.PANEL), jnp.float32), plgpu.Layout.WGMMA)
        sums = lax.fori_loop(0, segment.size, add_tile, [zeros] * count)

        # The result leaves through this warpgroup's half of the last tile, which nothing else reads any more.
        slot = _slot(segment.step + segment.size - 1)
        plgpu.barrier_wait(shared.total_ready.at[slot])
        inverse_total = plgpu.load(shared.inverse_total.at[slot], layout=BY_HEAD, optimized=False)
        plgpu.commit_smem()  # every warp is done with the tile
        for i, panel in enumerate(panels):
            staged, columns = shared.tiles.at[slot, panel], pl.ds(panel * ptx.PANEL, ptx.PANEL)
            staged[...] = (sums[i] * _by_head(inverse_total, ptx.PANEL)).astype(jnp.bfloat16)
            if angles is not None and i == count - 1:
                pl.when(half == 1)(functools.partial(ptx.rotate, staged, angles, inverse=True))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, out.at[segment.token, _heads(), columns], predicate=segment.whole)
            if parts is not None:
                plgpu.copy_smem_to_gmem(staged, parts.at[segment.part, _heads(), columns], predicate=~segment.whole)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(shared.slot_free.at[slot])


def _shared_memory() -> _Shared:
    return _Shared(
        q=plgpu.SMEM((HEADS, WIDTH), jnp.bfloat16, transforms=SWIZZLED),
        tiles=plgpu.SMEM((SLOTS, WIDTH // ptx.PANEL, TILE, ptx.PANEL), jnp.bfloat16, transforms=SWIZZLED),
        weights=plgpu.SMEM((SLOTS, HEADS, TILE), jnp.bfloat16, transforms=SWIZZLED),
        staged=plgpu.SMEM((gather.WORDS, 128), jnp.int32),
        rows=plgpu.SMEM((SLOTS, TILE), jnp.int32),
        shrink=plgpu.SMEM((SLOTS, HEADS), jnp.float32),
        inverse_total=plgpu.SMEM((SLOTS, HEADS), jnp.float32),
        q_ready=plgpu.Barrier(),
        tile_ready=plgpu.Barrier(num_barriers=SLOTS),
        weights_ready=plgpu.Barrier(num_barriers=SLOTS),
        total_ready=plgpu.Barrier(num_barriers=SLOTS),
        slot_free=plgpu.Barrier(num_barriers=SLOTS, num_arrivals=2),
    )


@functools.partial(jax.jit, static_argnames=("workers", "eps"))
def attend(
    q: BFloat16[Array, "tokens heads 512"],
    window: Keys,
    compressed: Keys | None,
    sinks: Float32[Array, "layers heads"],
    rotation: Rotation | None,
    schedule: Schedule | None,
    *,
    workers: int,
    eps: float,
) -> tuple[Array, ...]:
    """The output and, given a schedule, the parts of the tokens that it cuts and the log2 of those parts' totals."""
    heads, (shares, whole) = q.shape[1], (schedule.shares, schedule.whole) if schedule else (None, 0)

    def key_arrays(keys: Keys) -> _KeyRefs:
        return _KeyRefs(keys.pool.data, keys.pool.scales, jnp.asarray(keys.layer, jnp.int32).reshape(1), keys.indices)

    others, counts = (None, None) if compressed is None else (key_arrays(compressed), compressed.counts)
    operands, structure = jax.tree.flatten(_Inputs(q, key_arrays(window), others, counts, sinks, rotation, shares))
    outputs = [jax.ShapeDtypeStruct(q.shape, q.dtype)]
    if shares is not None:
        outputs.append(jax.ShapeDtypeStruct((2 * workers, heads, WIDTH), q.dtype))
        outputs.append(jax.ShapeDtypeStruct((2 * workers, heads), jnp.float32))

    def sparse_attention(*refs: Ref, **scratch: Ref) -> None:
        inputs, shared = jax.tree.unflatten(structure, refs[: len(operands)]), _Shared(**scratch)
        out, parts, log_totals = (*refs[len(operands) :], None, None)[:3]
        role = lax.axis_index("role")

        @pl.when(role == 0)
        def _() -> None:
            plgpu.set_max_registers(_GATHER_REGISTERS, action="decrease")
            _gather(inputs, shared, _Share.load(inputs, workers, whole))

        @pl.when(role == 1)
        def _() -> None:
            plgpu.set_max_registers(_SCORE_REGISTERS, action="decrease")
            _score(inputs, shared, _Share.load(inputs, workers, whole), log_totals, eps)

        @pl.when(role >= 2)
        def _() -> None:
            plgpu.set_max_registers(_ACCUMULATE_REGISTERS, action="increase")
            _accumulate(inputs, shared, _Share.load(inputs, workers, whole), role - 2, out, parts)

    return plgpu.kernel(
        sparse_attention,
        out_type=tuple(outputs),
        scratch_types=_shared_memory()._asdict(),
        grid=(workers, heads // HEADS),
        grid_names=("worker", "head_block"),
        num_threads=4,
        thread_name="role",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(*operands)
