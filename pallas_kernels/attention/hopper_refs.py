"""The Hopper attention kernel's sizes, and the memory that its warpgroups share."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.hopper_gather import ROW_WORDS
from pallas_kernels.attention.hopper_ptx import HELD, PANEL, SWIZZLED, Ref

HEADS = 64  # the M of one wgmma, and so the most that a block can take
WIDTH = 512
TILE = 64  # keys in one step of the online softmax
STAGES = 2  # tiles in shared memory at once


class KeyRefs(NamedTuple):
    """One `Keys` in global memory. `scales` is None for a bf16 pool."""

    data: Ref
    scales: Ref
    layer: Ref
    indices: Ref


class Inputs(NamedTuple):
    """The kernel's operands, in global memory."""

    q: Ref
    window: KeyRefs
    compressed: KeyRefs | None
    counts: Ref | None  # of compressed keys
    sinks: Ref
    rotation: Ref | None
    shares: Ref | None  # of the schedule


class Outputs(NamedTuple):
    """The kernel's results, in global memory. Only a call with a schedule has partial ones."""

    out: Ref
    partial_out: Ref | None = None
    partial_lse: Ref | None = None


class Shared(NamedTuple):
    """A block's shared memory. All but the query, its barriers and `staging` have one buffer for each stage."""

    transit: Ref  # the query's held channels on their way to registers, and in turn the result on its way out
    q: Ref  # the query's other channels
    tiles: Ref  # keys in bf16
    probs: Ref  # a tile's softmax numerators
    staging: Ref  # the packed high half of the next tile
    rows: Ref  # a tile's indices into the pool, so that the softmax can mask those that are -1
    rescale: Ref  # the factor by which a tile's new row maximum scales the accumulators
    inverse_row_sum: Ref
    held_ready: Ref  # TMA to softmax
    held_taken: Ref  # softmax to the accumulators, for each segment but the first
    q_ready: Ref  # TMA to softmax
    tile_ready: Ref  # gather to softmax
    probs_ready: Ref  # softmax to the accumulators
    row_sum_ready: Ref  # softmax to the accumulators, after a segment's last tile
    low_free: Ref  # both accumulators to gather, for a tile's first 32 keys
    stage_free: Ref  # and for the rest

    @property
    def lse(self) -> Ref:
        """The log-sum-exps that the rest of a cluster reads. A buffer of their own would take a kilobyte too many."""
        return self.inverse_row_sum.at[STAGES]

    @classmethod
    def scratch_types(cls) -> Self:
        """Returns what Pallas must allocate for each field."""
        return cls(
            transit=plgpu.SMEM((HELD // PANEL, HEADS, PANEL), jnp.bfloat16, transforms=SWIZZLED),
            q=plgpu.SMEM((HEADS, WIDTH - HELD), jnp.bfloat16, transforms=SWIZZLED),
            tiles=plgpu.SMEM((STAGES, WIDTH // PANEL, TILE, PANEL), jnp.bfloat16, transforms=SWIZZLED),
            probs=plgpu.SMEM((STAGES, HEADS, TILE), jnp.bfloat16, transforms=SWIZZLED),
            staging=plgpu.SMEM((ROW_WORDS, 128), jnp.int32),
            rows=plgpu.SMEM((STAGES, TILE), jnp.int32),
            rescale=plgpu.SMEM((STAGES, HEADS), jnp.float32),
            inverse_row_sum=plgpu.SMEM((STAGES + 1, HEADS), jnp.float32),
            held_ready=plgpu.Barrier(num_arrivals=HELD // PANEL),
            held_taken=plgpu.Barrier(),
            q_ready=plgpu.Barrier(),
            tile_ready=plgpu.Barrier(num_barriers=STAGES),
            probs_ready=plgpu.Barrier(num_barriers=STAGES),
            row_sum_ready=plgpu.Barrier(num_barriers=STAGES),
            low_free=plgpu.Barrier(num_barriers=STAGES, num_arrivals=2),
            stage_free=plgpu.Barrier(num_barriers=STAGES, num_arrivals=2),
        )
