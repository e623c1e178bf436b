"""The rows of `packing` in Triton: the router's kernel writes them, and a short batch is dispatched straight from them.

No launch then stands between the router and the all-gather, or between that and dispatch.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.experts import packing
from pallas_kernels.triton_launch import launch

_PIECES = tl.constexpr(packing.PIECES)
_LAST = tl.constexpr(2**31 - 1)  # sorts behind every valid choice


@triton.jit
def store_choices(out: tl.tensor, slots: tl.tensor, weights: tl.tensor, ROOM: tl.constexpr) -> None:
    """Writes the ROOM columns that follow the token in its row. `slots` and `weights` are already padded."""
    COLUMNS: tl.constexpr = slots.shape[0]
    k = tl.arange(0, COLUMNS)
    for field in tl.static_range(2):
        values = weights if field else slots.to(tl.float32)
        for i in tl.static_range(_PIECES):
            piece = values.to(out.dtype.element_ty)
            tl.store(out + (field * _PIECES + i) * COLUMNS + k, piece)
            values -= piece.to(tl.float32)
    unused = 2 * _PIECES * COLUMNS + tl.arange(0, 64)
    tl.store(out + unused, 0.0, unused < ROOM)


@triton.jit
def load_expert(
    slot: tl.tensor, first_slot: tl.tensor, mask: tl.tensor, COLUMNS: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Loads slots, which fit in their first two pieces, and returns them as this device's experts or -1."""
    total = tl.load(slot, mask, -1.0).to(tl.float32) + tl.load(slot + COLUMNS, mask, 0.0).to(tl.float32)
    expert = total.to(tl.int32) - tl.load(first_slot, mask, 0)
    return tl.where((expert >= 0) & (expert < GROUPS), expert, -1)


@triton.jit
def load_all_experts(
    slots: tl.tensor, first_slots: tl.tensor, T: tl.constexpr, SENDERS: tl.constexpr, COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Applies `load_expert` to every choice of the batch, with a row for each token."""
    token = tl.arange(0, triton.next_power_of_2(T))[:, None]
    slot = slots + token * STRIDE + tl.arange(0, COLUMNS)[None, :]
    return load_expert(slot, first_slots + token // (T // SENDERS), token < T, COLUMNS, GROUPS)


@triton.jit
def dispatch_token_packed(
    x: tl.tensor, first_slots: tl.tensor, rows: tl.tensor, row_of_choice: tl.tensor, sizes: tl.tensor,
    choices: tl.tensor, T: tl.constexpr, SENDERS: tl.constexpr, K: tl.constexpr, D: tl.constexpr, START: tl.constexpr,
    GROUPS: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Does what `triton.dispatch_token` does, and also writes the token's unpacked choices."""
    COLUMNS: tl.constexpr = triton.next_power_of_2(K)
    token = tl.program_id(0)
    if token >= T:
        counted = load_all_experts(x + START, first_slots, T, SENDERS, COLUMNS, GROUPS, STRIDE) == token - T
        tl.store(sizes + (token - T), tl.sum(counted.to(tl.int32)))
    else:
        k = tl.arange(0, COLUMNS)
        own = x + token * STRIDE
        own_experts = load_expert(own + START + k, first_slots + token // (T // SENDERS), token < T, COLUMNS, GROUPS)
        weights = tl.zeros((COLUMNS,), tl.float32)
        for i in tl.static_range(_PIECES):  # the smallest first
            weights += tl.load(own + START + (2 * _PIECES - 1 - i) * COLUMNS + k).to(tl.float32)
        own_rows = tl.full((COLUMNS,), -1, tl.int32)
        if tl.max(own_experts, 0) >= 0:
            d = tl.arange(0, triton.next_power_of_2(D))
            values = tl.load(own + d, d < D)
            experts = load_all_experts(x + START, first_slots, T, SENDERS, COLUMNS, GROUPS, STRIDE)
            choice = tl.arange(0, experts.shape[0])[:, None] * COLUMNS + k[None, :]
            keys = tl.where(experts >= 0, experts * (T * COLUMNS) + choice, _LAST)
            for j in range(K):
                expert = tl.max(tl.where(k == j, own_experts, -1), 0)
                if expert >= 0:
                    row = tl.sum((keys < (expert * T + token) * COLUMNS + j).to(tl.int32))
                    tl.store(rows + row.to(tl.int64) * D + d, values, d < D)
                    own_rows = tl.where(k == j, row, own_rows)
        tl.store(row_of_choice + token * K + k, own_rows, k < K)
        tl.store(choices + token * (2 * K) + k, own_experts.to(tl.float32), k < K)
        tl.store(choices + token * (2 * K) + K + k, weights, k < K)


@functools.partial(jax.jit, static_argnames=("groups", "width", "gpu"))
def dispatch(
    x: Float[Array, "T packed"], how: packing.Packing, groups: int, *, width: int, gpu: Gpu
) -> tuple[Float[Array, "R width"], Int[Array, "T k"], Int[Array, " G"], Float32[Array, "T 2 k"]]:
    """Returns what `triton.dispatch` does for the unpacked choices, and then those choices."""
    tokens = len(x)
    rows, row_of_choice, sizes, choices = launch(
        dispatch_token_packed,
        x,
        how.first_slots,
        out=[
            jax.ShapeDtypeStruct((tokens * how.k, width), x.dtype),
            jax.ShapeDtypeStruct((tokens, how.k), jnp.int32),
            jax.ShapeDtypeStruct((groups,), jnp.int32),
            jax.ShapeDtypeStruct((tokens, 2, how.k), jnp.float32),
        ],
        grid=(tokens + groups,),
        gpu=gpu,
        num_stages=1,
        T=tokens,
        SENDERS=len(how.first_slots),
        K=how.k,
        D=width,
        START=how.start,
        GROUPS=groups,
        STRIDE=x.shape[1],
    )
    return rows, row_of_choice, sizes, choices
