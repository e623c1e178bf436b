"""The indexer in Triton, as three launches.

1. `indexer_queries` rotates the queries, applies V4's Hadamard transform and rounds them to FP4's values. Doing
   that in each block of the next launch would make a decode step 2% slower.
2. `indexer_scores` multiplies them by the paged FP4 keys on the tensor cores, and sums over the heads. In decoding
   it splits each token's entries across blocks to fill the GPU. In prefill a block takes several tokens, so that they
   share the work of expanding the keys.
3. `indexer_top_k`, in `triton_top_k`, selects the best.

On Hopper, and for a prefill with FP8 activations, `triton_scores_128` computes the scores if the keys have the
release's width. Its layouts are those of Hopper's tensor cores.

V4.1's candidate pool takes one more launch, `indexer_top_blocks`. The layers that score only that pool need no kernel
of their own, since `Candidates.within` turns each token's blocks into a page table.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, lax

from pallas_kernels.backend import Gpu
from pallas_kernels.indexer import triton_scores_128
from pallas_kernels.indexer.reference import Candidates
from pallas_kernels.indexer.triton_scores import indexer_scores
from pallas_kernels.indexer.triton_top_k import GROUP, indexer_top_blocks, indexer_top_k
from pallas_kernels.ordering import after
from pallas_kernels.pools import IndexPool, Layer
from pallas_kernels.rotary import hadamard_signs
from pallas_kernels.triton_launch import launch, scalar
from pallas_kernels.triton_rows import (
    load_resident,
    load_rotation,
    power_of_two,
    rotate,
    round_fp4,
    split_scale,
    to_bf16,
)

SCORE_BYTES = 2**29  # the most scores held at once; a long chunk at a long context goes through in parts
KEYS = 128  # in one tile of the score kernel
SHARE_ABOVE = 128  # a step with more tokens than this is taken for a prefill, whose tokens share their keys
_COLUMNS = 256  # of a prefill's product: the heads of a block's tokens
_UNROLLED_PARTS = 8  # a loop would cut the layer's CUDA graph, and leave the GPU idle between its turns
_START_COST = 0.05  # of loading a block's queries, against scoring 8K tokens' entries


@triton.jit
def load_transform(signs: tl.tensor, WIDTH: tl.constexpr, HADAMARD: tl.constexpr) -> tl.tensor:
    """Loads the Hadamard matrix. Without one, it returns a stand-in that `round_queries` does not read."""
    transform = signs
    if HADAMARD:
        channel = tl.arange(0, WIDTH)
        transform = load_resident(signs + channel[:, None] * WIDTH + channel[None, :])
    return transform


@triton.jit
def round_queries(
    x: tl.tensor, rotation: tl.tensor, transform: tl.tensor, ROTARY: tl.constexpr, HADAMARD: tl.constexpr
) -> tl.tensor:
    """Rotates, transforms and rounds some heads of one token. The results are FP4 values, held in bf16."""
    HEADS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    cos, sin = load_rotation(rotation, WIDTH, ROTARY)
    x = rotate(x.to(tl.float32), cos, sin)
    if HADAMARD:
        x = to_bf16(tl.dot(x.to(tl.bfloat16), transform) * WIDTH**-0.5)
    scaled, exponents = split_scale(x.reshape(HEADS * WIDTH // 32, 32), 6.0, 0.0)
    return (round_fp4(scaled) * power_of_two(exponents)[:, None]).reshape(HEADS, WIDTH).to(tl.bfloat16)


@triton.jit
def indexer_queries(
    q: tl.tensor,
    rotation: tl.tensor,
    signs: tl.tensor,
    tokens: int,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> None:
    """Applies `round_queries` to HEAD_BLOCK heads of several tokens, since the matrix is larger than a token's."""
    transform = load_transform(signs, WIDTH, HADAMARD)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        offset = tl.cast(token, tl.int64) * (HEADS * WIDTH) + (head * WIDTH + tl.arange(0, WIDTH)[None, :])
        x = round_queries(tl.load(q + offset), rotation + token * ROTARY, transform, ROTARY, HADAMARD)
        tl.store(out + offset, x)


def _signs(q: Array, pool: IndexPool) -> Array:
    """Returns the Hadamard matrix, or a stand-in that the kernels do not read."""
    return jnp.asarray(hadamard_signs(q.shape[2]), q.dtype) if pool.hadamard else q


def _prepare_queries(q: Array, rotation: Array, pool: IndexPool, gpu: Gpu) -> Array:
    """Returns the queries as `indexer_scores` takes them."""
    tokens, heads, width = q.shape
    head_block = min(heads, 64 if tokens > SHARE_ABOVE else 16)
    (q,) = launch(
        indexer_queries,
        q,
        rotation,
        _signs(q, pool),
        tokens,
        out=[q],
        grid=(min(tokens, 3 * gpu.sm_count) if pool.hadamard else tokens, heads // head_block),
        gpu=gpu,
        HEADS=heads,
        HEAD_BLOCK=head_block,
        WIDTH=width,
        ROTARY=2 * rotation.shape[2],
        HADAMARD=pool.hadamard,
    )
    return q


def select_entries(
    q: Array,
    head_weights: Array,
    rotation: Array,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    *,
    kept: Candidates | None,
    top_k: int,
    fp8: bool,
    first_column: int,
    gpu: Gpu,
) -> Array:
    """Computes `indexer.select_entries`. `kept` is what the tokens' blocks leave of `candidates`, if they have any."""
    q = _prepare_queries(q, rotation, pool, gpu)
    operands = (q, head_weights, pool, layer)
    select = functools.partial(_select, *operands, top_k=top_k, first_column=first_column, fp8=fp8, gpu=gpu)
    is_prefill = len(q) > SHARE_ABOVE
    if kept is None or not is_prefill:
        return select(kept or candidates, share_keys=is_prefill)[0]

    # Tokens whose blocks drop nothing can still share their keys. Each launch sees the other's tokens as empty.
    keeps_all = candidates.counts <= kept.capacity
    first_pages = candidates.pages[:, : triton.cdiv(kept.capacity, candidates.page_rows)]
    short = dataclasses.replace(candidates, pages=first_pages, counts=jnp.where(keeps_all, candidates.counts, 0))
    long = dataclasses.replace(kept, counts=jnp.where(keeps_all, 0, kept.counts))
    return jnp.maximum(select(short, share_keys=True)[0], select(long, share_keys=False)[0])


def select_entries_and_blocks(
    q: Array,
    head_weights: Array,
    rotation: Array,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    *,
    top_k: int,
    top_blocks: int,
    block_size: int,
    fp8: bool,
    gpu: Gpu,
) -> tuple[Array, Array]:
    """Computes `indexer.select_entries_and_blocks`."""
    rows, blocks = _select(
        _prepare_queries(q, rotation, pool, gpu),
        head_weights,
        pool,
        layer,
        candidates,
        share_keys=len(q) > SHARE_ABOVE,
        top_k=top_k,
        top_blocks=top_blocks,
        block_size=block_size,
        fp8=fp8,
        gpu=gpu,
    )
    return rows, blocks


def _choose_splits(blocks: int, block_tokens: int, *, tiles: int, gpu: Gpu) -> int:
    """Returns how many ways to split each token's entries, so that the blocks fill the GPU."""
    if block_tokens == 1:
        return max(min(4 * gpu.sm_count // blocks, tiles), 1)
    # A block of several tokens fills an SM, so they run in waves, and the last wave should be nearly full.
    choices = range(1, min(tiles, max(gpu.sm_count // blocks, 4)) + 1)
    return min(choices, key=lambda splits: triton.cdiv(blocks * splits, gpu.sm_count) * (1 / splits + _START_COST))


def _select(
    q: Array,
    head_weights: Array,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    *,
    share_keys: bool,
    top_k: int,
    first_column: int = 0,
    top_blocks: int = 0,
    block_size: int = 1,
    fp8: bool,
    gpu: Gpu,
) -> tuple[Array, ...]:
    """Scores the candidates with prepared queries. Returns the best rows, and with `top_blocks` the best blocks too."""
    capacity = triton.cdiv(candidates.capacity, KEYS) * KEYS
    one_level_max = 2 * top_k * GROUP.value  # up to here, a shortlist would not even halve the row
    constants: dict[str, Any] = {
        "PAGES": candidates.pages.shape[1],
        "PAGE_ROWS": candidates.page_rows,
        "CAPACITY": capacity,
        "TOP_K": top_k,
        "ONE_LEVEL_MAX": one_level_max,
    }

    def score_and_select(per_token: tuple[Array, ...]) -> tuple[Array, ...]:
        assert pool.scales is not None
        q, head_weights, owners, counts = per_token
        tokens, heads, width = q.shape

        def int32_rows(columns: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((tokens, columns), jnp.int32)

        operands = (head_weights, pool.data, pool.scales, scalar(layer), candidates.pages, owners, counts)
        block_tokens = max(_COLUMNS // heads, 1) if share_keys else 1
        groups = triton.cdiv(tokens, block_tokens)
        spread = min(triton.cdiv(SHARE_ABOVE, block_tokens), groups)
        in_fp8 = fp8 and share_keys
        if width == triton_scores_128.WIDTH and (in_fp8 or gpu.compute_capability == 90):
            blocks = (2 if share_keys else 4) * gpu.sm_count
            splits = max(min(blocks // groups, capacity // 64), 1)
            score = functools.partial(launch, triton_scores_128.indexer_scores_128, q, num_stages=1, FP8=in_fp8)
        else:
            splits = _choose_splits(groups, block_tokens, tiles=capacity // KEYS, gpu=gpu)
            score = functools.partial(
                launch,
                indexer_scores,
                q,
                num_warps=8,
                num_stages=3 if block_tokens > 1 and gpu.shared_memory > 2**17 else 1,
                WIDTH=width,
                KEYS=KEYS,
            )
        scores, maxima = score(
            *operands,
            pool.data.shape[1],
            tokens,
            out=[int32_rows(capacity), int32_rows(capacity // GROUP.value)],
            grid=(groups + spread * (block_tokens - 1), splits),
            gpu=gpu,
            HEADS=heads,
            TOKENS=block_tokens,
            SPREAD=spread,
            SPLITS=splits,
            COLUMNS=head_weights.shape[1],
            FIRST_COLUMN=first_column,
            **constants,
        )
        scratch_columns = top_k * (GROUP.value + 1) if capacity > one_level_max else 1
        rows, _ = launch(
            indexer_top_k,
            scores,
            maxima,
            candidates.pages,
            owners,
            counts,
            out=[int32_rows(top_k), int32_rows(scratch_columns)],
            grid=(tokens,),
            gpu=gpu,
            # A prefill fills the GPU with small programs, which wait less at barriers.
            num_warps=2 if share_keys else 8,
            num_stages=1,
            TILE=2048 if share_keys else 4096,
            HELD=2048 if share_keys else max(min(triton.next_power_of_2(capacity), 16384), 4096),
            **constants,
        )
        if not top_blocks:
            return (rows,)
        best_blocks, _ = launch(
            indexer_top_blocks,
            scores,
            counts,
            out=[int32_rows(top_blocks), int32_rows(max(capacity // block_size, 1))],
            grid=(tokens,),
            gpu=gpu,
            num_warps=8,
            num_stages=1,
            CAPACITY=capacity,
            BLOCK=block_size,
            TOP_BLOCKS=top_blocks,
            TILE=4096,
        )
        return rows, best_blocks

    tokens = len(q)
    per_token = (q, head_weights, candidates.owners, candidates.counts)
    parts = triton.cdiv(4 * tokens * capacity, SCORE_BYTES)
    if parts == 1:
        return score_and_select(per_token)

    def split_into_parts(x: Array) -> Array:
        padding = [(0, -tokens % parts)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(parts, -1, *x.shape[1:])

    by_part = jax.tree.map(split_into_parts, per_token)
    if parts > _UNROLLED_PARTS:
        return tuple(result.reshape(-1, result.shape[-1])[:tokens] for result in lax.map(score_and_select, by_part))
    done: list[tuple[Array, ...]] = []
    for part in range(parts):
        *others, counts = (x[part] for x in by_part)
        for result in done[-1] if done else ():
            counts = after(result, counts)  # or XLA would hold every part's scores at once
        done.append(score_and_select((*others, counts)))
    return tuple(jnp.concatenate(results)[:tokens] for results in zip(*done, strict=True))
