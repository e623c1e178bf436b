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
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.attention import hopper_ptx as ptx
from pallas_kernels.attention.hopper_ptx import BY_HEAD, BY_KEY, SWIZZLED, Ref
from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.schedule import count_tiles
from pallas_kernels.rotary import Rotation

HEADS, WIDTH, TILE, SLOTS = 64, 512, 64, 2
_LOG2E = math.log2(math.e)
REGS, PDL, PARAMS = (112, 80, 160), False, {}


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


@dataclasses.dataclass(frozen=True)
class _Share:
    """This block's work: a row of `Schedule.shares`, or every `stride`-th token whole."""

    inputs: _Inputs
    stride: int
    first_token: Array
    first_tile: Array
    last_token: Array
    stop_tile: Array
    owner: Array

    @classmethod
    def load(cls, inputs: _Inputs, workers: int) -> "_Share":
        worker = lax.axis_index("worker")
        if inputs.shares is not None:
            return cls(inputs, 1, *(inputs.shares[worker, i] for i in range(5)))
        return cls(inputs, workers, worker, jnp.int32(0), jnp.int32(inputs.q.shape[0] - 1), jnp.int32(2**30), worker)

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
            return token + self.stride, jnp.int32(0), step + size

        lax.while_loop(lambda c: c[0] <= self.last_token, visit, (self.first_token, self.first_tile, jnp.int32(0)))


def _heads() -> Any:
    return pl.ds(lax.axis_index("head_block") * HEADS, HEADS)


def _by_head(x: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(x, (HEADS, columns), [0])


def _gather(inputs: _Inputs, shared: _Shared, share: _Share) -> None:
    """Keeps three tiles under way: one on its way to registers, one to L2, and one whose indices are being read."""
    key_sets = inputs.window, inputs.compressed or inputs.window
    pools = [ref.at[keys.layer[0]] for keys in key_sets for ref in (keys.data, keys.scales)]
    (tokens, window_keys), compressed_keys = inputs.window.indices.shape, key_sets[1].indices.shape[1]
    window_tiles = pl.cdiv(window_keys, TILE)

    def look_up(token: Array, tile: Array) -> tuple[Array, Array, Array]:
        live, in_window = share.holds(token, tile), tile < window_tiles
        start = jnp.where(in_window, tile, tile - window_tiles) * TILE
        stop = jnp.where(live, jnp.where(in_window, window_keys, compressed_keys), 0)
        lists = [keys.indices.at[jnp.minimum(token, tokens - 1)] for keys in key_sets]
        in_window = in_window.astype(jnp.int32)
        return live, in_window, ptx.load_indices(lists[0], lists[1], in_window, start, stop)

    def advance(token: Array, tile: Array, tiles: Array) -> tuple[Array, Array, Array]:
        done = tile + 1 >= tiles
        token = jnp.where(done, token + share.stride, token)
        return token, jnp.where(done, 0, tile + 1), share.tiles(token)

    def fetch(carry: Any) -> Any:
        step, (_, in_window, rows), following, cursor = carry
        slot = step & 1
        raw = ptx.load_rows(pools, in_window, rows)
        ptx.prefetch_rows(pools, *following[1:])
        cursor = advance(*cursor)
        after_that = look_up(*cursor[:2])
        pl.when(step >= SLOTS)(lambda: plgpu.barrier_wait(shared.slot_free.at[slot]))
        ptx.store_rows(shared.tiles.at[slot], shared.rows.at[slot], raw, rows)
        ptx.fence()
        plgpu.barrier_arrive(shared.tile_ready.at[slot])
        return step + 1, following, after_that, cursor

    first = look_up(share.first_token, share.first_tile)
    cursor = advance(share.first_token, share.first_tile, share.tiles(share.first_token))
    lax.while_loop(lambda carry: carry[1][0], fetch, (jnp.int32(0), first, look_up(*cursor[:2]), cursor))


def _score(inputs: _Inputs, shared: _Shared, share: _Share, log_totals: Ref | None, eps: float) -> None:
    def load_q(token: Array) -> None:
        plgpu.copy_gmem_to_smem(inputs.q.at[token, _heads()], shared.q, shared.q_ready)

    pl.when(share.first_token <= share.last_token)(lambda: load_q(share.first_token))
    sink = plgpu.load(inputs.sinks.at[inputs.window.layer[0], _heads()], layout=BY_HEAD, optimized=False) * _LOG2E

    @share.for_each_segment
    def _(segment: _Segment) -> None:
        next_token = segment.token + share.stride
        more = next_token <= share.last_token
        scale = plgpu.layout_cast(jnp.full((HEADS,), WIDTH**-0.5 * _LOG2E, jnp.float32), BY_HEAD)
        angles = None if inputs.rotation is None else ptx.load_angles(inputs.rotation.at[segment.token])
        plgpu.barrier_wait(shared.q_ready)
        if angles is not None:
            ptx.rotate(shared.q, angles, inverse=False)
            scale *= lax.rsqrt(ptx.sum_of_squares(shared.q) * (1 / WIDTH) + eps)
            plgpu.commit_smem()
        pl.when(more)(lambda: ptx.prefetch(inputs.q.at[next_token, _heads()]))

        def add_tile(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            top, total = carry
            slot = (segment.step + i) & 1
            plgpu.barrier_wait(shared.tile_ready.at[slot])
            rows = plgpu.load(shared.rows.at[slot], layout=BY_KEY, optimized=False)
            logits = ptx.logits(shared.q, shared.tiles.at[slot])

            @pl.when(more & (i == segment.size - 1))
            def _() -> None:
                plgpu.commit_smem()  # every warp is done with the old query
                load_q(next_token)

            named = lax.broadcast_in_dim(rows, logits.shape, [1]) >= 0
            logits = jnp.where(named, logits * _by_head(scale, TILE), -jnp.inf)
            new_top = jnp.maximum(top, logits.max(axis=1))
            shrink, weights = jnp.exp2(top - new_top), jnp.exp2(logits - _by_head(new_top, TILE))
            shared.shrink[slot] = shrink
            shared.weights[slot] = weights.astype(jnp.bfloat16)
            ptx.fence()
            plgpu.barrier_arrive(shared.weights_ready.at[slot])
            return new_top, total * shrink + weights.sum(axis=1)

        top = jnp.maximum(sink, -1e30)  # stays finite when a tile has no key
        total = jnp.exp2(sink - top) * segment.opens.astype(jnp.float32)
        top, total = lax.fori_loop(0, segment.size, add_tile, (top, total))
        slot = (segment.step + segment.size - 1) & 1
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
            slot = (segment.step + i) & 1
            plgpu.barrier_wait(shared.weights_ready.at[slot])
            shrink = _by_head(plgpu.load(shared.shrink.at[slot], layout=BY_HEAD, optimized=False), ptx.PANEL)

            def products(accs: list[Ref]) -> None:
                for acc, panel in zip(accs, panels, strict=True):
                    plgpu.wgmma(acc, shared.weights.at[slot], shared.tiles.at[slot, panel])

            sums = pl.run_state(products)([plgpu.ACC.init(x * shrink) for x in sums])
            pl.when(i < segment.size - 1)(lambda: plgpu.barrier_arrive(shared.slot_free.at[slot]))
            return sums

        angles = None if inputs.rotation is None else ptx.load_angles(inputs.rotation.at[segment.token])
        zeros = plgpu.layout_cast(jnp.zeros((HEADS, ptx.PANEL), jnp.float32), plgpu.Layout.WGMMA)
        sums = lax.fori_loop(0, segment.size, add_tile, [zeros] * count)

        # The result leaves through this warpgroup's half of the last tile, which nothing else reads any more.
        slot = (segment.step + segment.size - 1) & 1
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
    shares: Int32[Array, "workers 5"] | None,
    *,
    workers: int,
    eps: float,
) -> tuple[Array, ...]:
    """The output and, given `shares`, the parts of the tokens that they cut and the log2 of those parts' totals."""
    tokens, heads, _ = q.shape

    def key_arrays(keys: Keys) -> _KeyRefs:
        return _KeyRefs(keys.pool.data, keys.pool.scales, jnp.asarray(keys.layer, jnp.int32).reshape(1), keys.indices)

    others = (None, None) if compressed is None else (key_arrays(compressed), compressed.counts)
    operands, structure = jax.tree.flatten(_Inputs(q, key_arrays(window), *others, sinks, rotation, shares))
    outputs = [jax.ShapeDtypeStruct(q.shape, q.dtype)]
    if shares is not None:
        outputs.append(jax.ShapeDtypeStruct((2 * workers, heads, WIDTH), q.dtype))
        outputs.append(jax.ShapeDtypeStruct((2 * workers, heads), jnp.float32))

    def sparse_attention(*refs: Ref, **scratch: Ref) -> None:
        inputs, shared = structure.unflatten(refs[: len(operands)]), _Shared(**scratch)
        out, parts, log_totals = (*refs[len(operands) :], None, None)[:3]
        role = lax.axis_index("role")
        if PDL:
            plgpu.griddepcontrol_wait()

        @pl.when(role == 0)
        def _() -> None:
            plgpu.set_max_registers(REGS[0], action="decrease")
            _gather(inputs, shared, _Share.load(inputs, workers))

        @pl.when(role == 1)
        def _() -> None:
            plgpu.set_max_registers(REGS[1], action="decrease")
            _score(inputs, shared, _Share.load(inputs, workers), log_totals, eps)

        @pl.when(role >= 2)
        def _() -> None:
            plgpu.set_max_registers(REGS[2], action="increase")
            _accumulate(inputs, shared, _Share.load(inputs, workers), role - 2, out, parts)

    return plgpu.kernel(
        sparse_attention,
        out_type=tuple(outputs),
        scratch_types=_shared_memory()._asdict(),
        grid=(workers, heads // HEADS),
        grid_names=("worker", "head_block"),
        num_threads=4,
        thread_name="role",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane, **PARAMS
        ),
    )(*operands)
