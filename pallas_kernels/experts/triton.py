"""Row layout and combine in Triton, one launch each.

A choice's row is the number of valid choices that sort before it, so each token finds its rows by counting: there is
no sort and no atomic, and the layout is the reference's.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.triton_launch import launch

# Counting is quadratic, so a long batch is counted in chunks, with a table of where each chunk's rows begin.
_LONGEST_WHOLE = 1024
_CHUNK = 128


@triton.jit
def load_experts(choices: tl.tensor, i: tl.tensor, live: tl.tensor, K: tl.constexpr, FIELDS: tl.constexpr) -> tl.tensor:
    """Choices count on from one token to the next."""
    return tl.load(choices + i // K * (FIELDS * K) + i % K, live, -1.0).to(tl.int32)


@triton.jit
def dispatch_token(
    x: tl.tensor, choices: tl.tensor, offsets: tl.tensor, rows: tl.tensor, row_of_choice: tl.tensor, sizes: tl.tensor,
    T: tl.constexpr, K: tl.constexpr, FIELDS: tl.constexpr, D: tl.constexpr, GROUPS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Programs past the last token count one expert each."""
    t = tl.program_id(0)
    i = tl.arange(0, triton.next_power_of_2(CHUNK * K))
    if t >= T:
        tl.store(sizes + (t - T), tl.sum((load_experts(choices, i, i < T * K, K, FIELDS) == t - T).to(tl.int32), 0))
    else:
        slot = tl.arange(0, triton.next_power_of_2(K))
        mine = load_experts(choices, t * K + slot, slot < K, K, FIELDS)
        found = tl.full(slot.shape, -1, tl.int32)
        if tl.max(mine, 0) >= 0:
            d = tl.arange(0, triton.next_power_of_2(D))
            values = tl.load(x + t.to(tl.int64) * D + d, d < D)
            choice = t // CHUNK * CHUNK * K + i
            others = load_experts(choices, choice, (i < CHUNK * K) & (choice < T * K), K, FIELDS)
            for j in range(K):
                expert = tl.load(choices + t * (FIELDS * K) + j).to(tl.int32)
                if expert >= 0:
                    is_before = (others == expert) & (choice < t * K + j)
                    if T > CHUNK:
                        row = tl.load(offsets + t // CHUNK * GROUPS + expert) + tl.sum(is_before.to(tl.int32), 0)
                    else:
                        row = tl.sum((is_before | (others >= 0) & (others < expert)).to(tl.int32), 0)
                    tl.store(rows + row.to(tl.int64) * D + d, values, d < D)
                    found = tl.where(slot == j, row, found)
        tl.store(row_of_choice + t * K + slot, found, slot < K)


@triton.jit
def combine_token(
    rows: tl.tensor, row_of_choice: tl.tensor, choices: tl.tensor, out: tl.tensor,
    K: tl.constexpr, FIELDS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    t, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(K):
        row, weight = tl.load(row_of_choice + t * K + j), tl.load(choices + (t * FIELDS + 1) * K + j)
        values = tl.load(rows + row.to(tl.int64) * D + d, (row >= 0) & (d < D), 0.0)
        total += values.to(tl.float32) * tl.where(row >= 0, weight, 0.0)
    tl.store(out + t * D + d, total.to(out.dtype.element_ty), d < D)


@functools.partial(jax.jit, static_argnames=("groups", "gpu"))
def dispatch(
    x: Float[Array, "T D"], choices: Float32[Array, "T fields k"], groups: int, *, gpu: Gpu | None
) -> tuple[Float[Array, "T*k D"], Int[Array, "T k"], Int[Array, " G"]]:
    """As the reference, except that the rows past the last valid choice are left unwritten."""
    (tokens, width), (_, fields, k) = x.shape, choices.shape
    whole = tokens <= _LONGEST_WHOLE
    offsets = choices  # a stand-in, which a whole batch does not read
    if not whole:
        experts = jnp.pad(choices[:, 0].astype(jnp.int32), ((0, -tokens % _CHUNK), (0, 0)), constant_values=-1)
        counts = jnp.sum(experts.reshape(-1, 1, _CHUNK * k) == jnp.arange(groups)[:, None], axis=-1, dtype=jnp.int32)
        totals = counts.sum(0)
        offsets = (jnp.cumsum(totals) - totals) + (jnp.cumsum(counts, 0) - counts)
    shapes = ((tokens * k, width), x.dtype), ((tokens, k), jnp.int32), ((groups,), jnp.int32)
    rows, row_of_choice, sizes = launch(
        dispatch_token, x, choices, offsets,
        out=[jax.ShapeDtypeStruct(*shape) for shape in shapes],
        grid=(tokens + groups * whole,), gpu=gpu, num_warps=8 if whole and tokens > 256 else 4, num_stages=1,
        T=tokens, K=k, FIELDS=fields, D=width, GROUPS=groups, CHUNK=tokens if whole else _CHUNK,
    )  # fmt: skip
    return rows, row_of_choice, sizes if whole else totals


@functools.partial(jax.jit, static_argnames="gpu")
def combine(
    rows: Float[Array, "R D"],
    row_of_choice: Int[Array, "T k"],
    choices: Float32[Array, "T fields k"],
    *,
    gpu: Gpu | None,
) -> Float[Array, "T D"]:
    (tokens, fields, k), width = choices.shape, rows.shape[1]
    block = min(triton.next_power_of_2(width), 1024 if tokens <= 256 else 4096)
    (out,) = launch(
        combine_token, rows, row_of_choice, choices,
        out=[jax.ShapeDtypeStruct((tokens, width), rows.dtype)], grid=(tokens, -(-width // block)), gpu=gpu,
        K=k, FIELDS=fields, D=width, BLOCK=block,
    )  # fmt: skip
    return out
