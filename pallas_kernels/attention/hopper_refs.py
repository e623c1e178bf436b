"""The Hopper attention kernel's sizes, and the memory that its warpgroups share."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.hopper_gather import ROW_WORDS
from pallas_kernels.attention.hopper_ptx import PANEL, SWIZZLED, Ref

HEADS = 64  # of a block: the M of one wgmma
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
    """A block's shared memory. All but the query, its barrier and `staging` have one buffer for each stage."""

    q: Ref
    tiles: Ref  # keys in bf16
    probs: Ref  # a tile's softmax numerators
    staging: Ref  # the packed high half of the next tile
    rows: Ref  # a tile's indices into the pool, so that the softmax can mask those that are -1
    rescale: Ref  # the factor by which a tile's new row maximum scales the accumulators
    inverse_row_sum: Ref
    q_ready: Ref  # TMA to the softmax warpgroup
    tile_ready: Ref  # gather to softmax
    probs_ready: Ref  # softmax to the accumulators
    row_sum_ready: Ref  # softmax to the accumulators, after a segment's last tile
    stage_free: Ref  # both accumulators to gather

    @classmethod
    def scratch_types(cls) -> Self:
        """Returns what Pallas must allocate for each field."""
        return cls(
            q=plgpu.SMEM((HEADS, WIDTH), jnp.bfloat16, transforms=SWIZZLED),
            tiles=plgpu.SMEM((STAGES, WIDTH // PANEL, TILE, PANEL), jnp.bfloat16, transforms=SWIZZLED),
            probs=plgpu.SMEM((STAGES, HEADS, TILE), jnp.bfloat16, transforms=SWIZZLED),
            staging=plgpu.SMEM((ROW_WORDS, 128), jnp.int32),
            rows=plgpu.SMEM((STAGES, TILE), jnp.int32),
            rescale=plgpu.SMEM((STAGES, HEADS), jnp.float32),
            inverse_row_sum=plgpu.SMEM((STAGES, HEADS), jnp.float32),
            q_ready=plgpu.Barrier(),
            tile_ready=plgpu.Barrier(num_barriers=STAGES),
            probs_ready=plgpu.Barrier(num_barriers=STAGES),
            row_sum_ready=plgpu.Barrier(num_barriers=STAGES),
            stage_free=plgpu.Barrier(num_barriers=STAGES, num_arrivals=2),
        )


# The order of the buffers in shared memory. Pallas would sort a dict by name, so a new name would move its buffer.
ALLOCATION_ORDER = (
    "inverse_row_sum",
    "q",
    "q_ready",
    "rows",
    "rescale",
    "stage_free",
    "staging",
    "tile_ready",
    "tiles",
    "row_sum_ready",
    "probs",
    "probs_ready",
)
