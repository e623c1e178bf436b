"""The experts' dispatch and combine in Triton, which are also known as permute and unpermute. Each is one launch.

Dispatch is a counting sort without its scatter phase. A choice's row is the number of valid choices that sort before
it, so each token's program finds its own rows by counting. That needs no atomics, and gives the reference's layout.

Counting over the whole batch is quadratic. So for a long batch, XLA first computes where each chunk of tokens begins
within each expert's rows, and a program counts only within its own chunk.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.triton_launch import InPlace, launch

_MAX_UNCHUNKED_TOKENS = 1024
_CHUNK = 128


@triton.jit
def load_experts(choices: tl.tensor, i: tl.tensor, mask: tl.tensor, K: tl.constexpr, FIELDS: tl.constexpr) -> tl.tensor:
    """Loads the experts of choices `i`, or -1 outside `mask`. Choice j of token t is number t * K + j."""
    return tl.load(choices + i // K * (FIELDS * K) + i % K, mask, -1.0).to(tl.int32)


@triton.jit
def dispatch_token(
    x: tl.tensor, choices: tl.tensor, offsets: tl.tensor, rows: tl.tensor, row_of_choice: tl.tensor, sizes: tl.tensor,
    T: tl.constexpr, K: tl.constexpr, FIELDS: tl.constexpr, D: tl.constexpr, GROUPS: tl.constexpr, CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Copies one token to a row for each of its valid choices. Programs past the last token count one expert each."""
    token = tl.program_id(0)
    i = tl.arange(0, triton.next_power_of_2(CHUNK * K))
    if token >= T:
        size = sizes + (token - T)
        all_experts = load_experts(choices, i, i < T * K, K, FIELDS)
        tl.store(size, tl.sum((all_experts == token - T).to(tl.int32), 0))
    else:
        k = tl.arange(0, triton.next_power_of_2(K))
        own_experts = load_experts(choices, token * K + k, k < K, K, FIELDS)
        own_rows = tl.full(k.shape, -1, tl.int32)
        if tl.max(own_experts, 0) >= 0:
            d = tl.arange(0, triton.next_power_of_2(D))
            values = tl.load(x + token.to(tl.int64) * STRIDE + d, d < D)
            choice = token // CHUNK * CHUNK * K + i
            chunk_experts = load_experts(choices, choice, (i < CHUNK * K) & (choice < T * K), K, FIELDS)
            for j in range(K):
                expert = tl.load(choices + token * (FIELDS * K) + j).to(tl.int32)
                if expert >= 0:
                    is_before = (chunk_experts == expert) & (choice < token * K + j)
                    if T > CHUNK:
                        row = tl.load(offsets + token // CHUNK * GROUPS + expert) + tl.sum(is_before.to(tl.int32), 0)
                    else:
                        is_lower_expert = (chunk_experts >= 0) & (chunk_experts < expert)
                        row = tl.sum((is_before | is_lower_expert).to(tl.int32), 0)
                    tl.store(rows + row.to(tl.int64) * D + d, values, d < D)
                    own_rows = tl.where(k == j, row, own_rows)
        tl.store(row_of_choice + token * K + k, own_rows, k < K)


@triton.jit
def combine_token(
    rows: tl.tensor, row_of_choice: tl.tensor, choices: tl.tensor, out: tl.tensor,
    K: tl.constexpr, FIELDS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes BLOCK channels of one token's weighted sum."""
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(K):
        row = tl.load(row_of_choice + token * K + j)
        weight = tl.load(choices + (token * FIELDS + 1) * K + j)
        values = tl.load(rows + row.to(tl.int64) * D + d, (row >= 0) & (d < D), 0.0)
        acc += values.to(tl.float32) * tl.where(row >= 0, weight, 0.0)
    tl.store(out + token * D + d, acc.to(out.dtype.element_ty), d < D)


@triton.jit
def combine_token_if_chosen(
    rows: tl.tensor, row_of_choice: tl.tensor, choices: tl.tensor, out: tl.tensor,
    K: tl.constexpr, FIELDS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Does what `combine_token` does, but leaves `out` as it is for a token that has no row."""
    k = tl.arange(0, triton.next_power_of_2(K))
    if tl.max(tl.load(row_of_choice + tl.program_id(0) * K + k, k < K, -1), 0) >= 0:
        combine_token(rows, row_of_choice, choices, out, K, FIELDS, D, BLOCK)


def _count_chunks(choices: Array, groups: int) -> tuple[Int[Array, "chunks G"], Int[Array, " G"]]:
    """Returns the row at which each chunk's choices of each expert begin, and each expert's number of rows."""
    tokens, _, k = choices.shape
    experts = jnp.pad(choices[:, 0].astype(jnp.int32), ((0, -tokens % _CHUNK), (0, 0)), constant_values=-1)
    counts = jnp.sum(experts.reshape(-1, 1, _CHUNK * k) == jnp.arange(groups)[:, None], axis=-1, dtype=jnp.int32)
    sizes = counts.sum(0)
    expert_starts = jnp.cumsum(sizes) - sizes
    return expert_starts + (jnp.cumsum(counts, 0) - counts), sizes


@functools.partial(jax.jit, static_argnames=("groups", "shape", "gpu"))
def dispatch(
    x: Float[Array, "T D+extra"],
    choices: Float32[Array, "T fields k"],
    groups: int,
    *,
    shape: tuple[int, int] | None = None,
    gpu: Gpu,
) -> tuple[Float[Array, "R D"], Int[Array, "T k"], Int[Array, " G"]]:
    """Does what `reference.dispatch` does, but leaves the rows past the last valid choice unwritten."""
    tokens, fields, k = choices.shape
    capacity, width = shape or (tokens * k, x.shape[1])
    is_chunked = tokens > _MAX_UNCHUNKED_TOKENS
    offsets = choices  # a stand-in, which the kernel reads only if the batch is chunked
    if is_chunked:
        offsets, chunked_sizes = _count_chunks(choices, groups)
    rows, row_of_choice, sizes = launch(
        dispatch_token,
        x,
        choices,
        offsets,
        out=[
            jax.ShapeDtypeStruct((capacity, width), x.dtype),
            jax.ShapeDtypeStruct((tokens, k), jnp.int32),
            jax.ShapeDtypeStruct((groups,), jnp.int32),
        ],
        grid=(tokens if is_chunked else tokens + groups,),
        gpu=gpu,
        num_warps=8 if not is_chunked and tokens > 256 else 4,
        num_stages=1,
        T=tokens,
        K=k,
        FIELDS=fields,
        D=width,
        GROUPS=groups,
        CHUNK=_CHUNK if is_chunked else tokens,
        STRIDE=x.shape[1],
    )
    return rows, row_of_choice, chunked_sizes if is_chunked else sizes


@functools.partial(jax.jit, static_argnames="gpu")
def combine(
    rows: Float[Array, "R D"],
    row_of_choice: Int[Array, "T k"],
    choices: Float32[Array, "T fields k"],
    earlier: Float[Array, "T D"] | None = None,
    *,
    gpu: Gpu,
) -> Float[Array, "T D"]:
    """Does what `reference.combine` does."""
    tokens, fields, k = choices.shape
    width = rows.shape[1]
    block = min(triton.next_power_of_2(width), 1024 if tokens <= 256 else 4096)
    run = functools.partial(
        launch, grid=(tokens, triton.cdiv(width, block)), gpu=gpu, K=k, FIELDS=fields, D=width, BLOCK=block
    )
    if earlier is None:
        sums = jax.ShapeDtypeStruct((tokens, width), rows.dtype)
        (out,) = run(combine_token, rows, row_of_choice, choices, out=[sums])
    else:
        (out,) = run(combine_token_if_chosen, rows, row_of_choice, choices, InPlace(earlier))
    return out
