"""Three kernels: the queries' quantisation, the scores, and an exact top-k that searches for its threshold."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, lax

from pallas_kernels.backend import Gpu
from pallas_kernels.indexer.reference import Candidates
from pallas_kernels.pools import IndexPool, Layer
from pallas_kernels.rotary import hadamard_signs
from pallas_kernels.triton_launch import launch, scalar
from pallas_kernels.triton_rows import load_rotation, power_of_two, rotate, round_fp4, split_scale, to_bf16

SCORE_BYTES = 2**29  # scores held at once; a long chunk at a long context goes through in parts
KEYS = 128  # per tile of the score kernel
SHARE_ABOVE = 128  # a step with more tokens than this is taken for a prefill
GROUP = tl.constexpr(16)  # neighbouring scores that one maximum stands for
LOWEST = tl.constexpr(-(2**31))


@triton.jit
def indexer_queries(
    q: tl.tensor,
    rotation: tl.tensor,
    signs: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A block makes CHANNELS channels of BLOCK heads."""
    t, c = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    mine = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    heads = (t * HEADS + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]) * WIDTH
    x, transform = tl.load(q + heads + c[None, :]), tl.load(signs + c[:, None] * WIDTH + mine)
    cos, sin = load_rotation(rotation + t * ROTARY, WIDTH, ROTARY)
    x = to_bf16(tl.dot(rotate(x.to(tl.float32), cos, sin).to(tl.bfloat16), transform) * WIDTH**-0.5)
    scaled, exponents = split_scale(x.reshape(BLOCK * CHANNELS // 32, 32), 6.0, 0.0)
    tl.store(out + heads + mine, (round_fp4(scaled) * power_of_two(exponents)[:, None]).reshape(BLOCK, CHANNELS))


@triton.jit
def expand_keys(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Codes [keys, n] in the low four bits, with exponents [keys, n / 32], as bf16."""
    codes = codes.to(tl.uint16)
    tiny = (((codes & 7) << 6) | ((codes & 8) << 12)).to(tl.uint16).to(tl.bfloat16, bitcast=True)  # value * 2**-126
    scale = (exponents.to(tl.uint16) << 7).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    scale = tl.broadcast_to(scale[:, :, None], (codes.shape[0], codes.shape[1] // 32, 32)).reshape(codes.shape)
    return tiny * tl.full((), 2.0**126, tl.bfloat16) * scale


@triton.jit
def indexer_scores(
    q: tl.tensor,
    head_weights: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    layer: tl.tensor,
    pages: tl.tensor,
    owners: tl.tensor,
    counts: tl.tensor,
    pool_rows: int,
    tokens: int,
    ranks: tl.tensor,
    maxima: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    CAPACITY: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    DIRECT: tl.constexpr,
) -> None:
    """Writes scores as integers of the same order, and the maximum of every GROUP.

    A block takes TOKENS neighbours. Those of one request, as in prefill, share the work of expanding its keys.
    """
    first, split, first_row = tl.program_id(0) * TOKENS, tl.program_id(1), tl.load(layer).to(tl.int64) * pool_rows
    t = (first + tl.arange(0, TOKENS)).to(tl.int64)
    own_counts, own_owners = tl.load(counts + t, t < tokens, 0), tl.load(owners + t, t < tokens, -1)
    h, c = first.to(tl.int64) * HEADS + tl.arange(0, TOKENS * HEADS)[None, :], tl.arange(0, WIDTH // 2)
    q += h * WIDTH + c[:, None]
    real, block = h < tokens * HEADS, tl.arange(0, WIDTH // 64)[None, :]
    q_low, q_high, weights = tl.load(q, real, 0.0), tl.load(q + WIDTH // 2, real, 0.0), tl.load(head_weights + h, real)
    waiting = own_counts > tl.maximum(TOP_K, split * KEYS)
    owner = tl.max(tl.where(waiting, own_owners, -1), 0)
    while owner >= 0:
        served = waiting & (own_owners == owner)
        count = tl.max(tl.where(served, own_counts, 0), 0)
        for start in range(split * KEYS, count, SPLITS * KEYS):
            entry = start + tl.arange(0, KEYS)
            page = tl.load(pages + owner * PAGES + entry // PAGE_ROWS, entry < count, 0)
            row = (first_row + page * PAGE_ROWS + entry % PAGE_ROWS)[:, None]
            codes, exponents = tl.load(data + row * (WIDTH // 2) + c[None, :]), scales + row * (WIDTH // 32) + block
            low, high = tl.load(exponents), tl.load(exponents + WIDTH // 64)
            products = tl.dot(expand_keys(codes >> 4, high), q_high, tl.dot(expand_keys(codes, low), q_low))
            scores = tl.sum((tl.maximum(products, 0.0) * weights).reshape(KEYS, TOKENS, HEADS), 2)
            bits = scores.to(tl.int32, bitcast=True)
            rank = tl.where(entry[:, None] < own_counts, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), LOWEST)
            tl.store(ranks + t * CAPACITY + entry[:, None], rank, served)
            if CAPACITY > DIRECT:
                group = start // GROUP + tl.arange(0, KEYS // GROUP)[:, None]
                largest = tl.max(rank.reshape(KEYS // GROUP, GROUP, TOKENS), 1)
                tl.store(maxima + t * (CAPACITY // GROUP) + group, largest, served)
        waiting &= ~served
        owner = tl.max(tl.where(waiting, own_owners, -1), 0)


@triton.jit
def count_from(head: tl.tensor, ranks: tl.tensor, count: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """How many ranks reach `threshold`. Their first tile, `head`, stays in registers."""
    hits = (head >= threshold).to(tl.int32)
    for start in range(head.shape[0], count, head.shape[0]):
        i = start + tl.arange(0, head.shape[0])
        hits += tl.load(ranks + i, i < count, LOWEST) >= threshold
    return tl.sum(hits, 0)


@triton.jit
def keep_best(ranks: tl.tensor, count: tl.tensor, out: tl.tensor, K: tl.constexpr, TILE: tl.constexpr) -> None:
    """Writes the places of the K largest of `count` >= K ranks, in rising order of place."""
    i = tl.arange(0, TILE)
    head = tl.load(ranks + i, i < count, LOWEST)
    # The K-th largest is found bit by bit, stopping as soon as a threshold keeps exactly K.
    threshold, kept, bit = tl.full((), LOWEST, tl.int32), count, tl.full((), 31, tl.int32)
    while (bit >= 0) & (kept != K):
        trial = threshold ^ (1 << bit)
        reached = count_from(head, ranks, count, trial)
        threshold, kept = tl.where(reached >= K, trial, threshold), tl.where(reached >= K, reached, kept)
        bit -= 1
    ties = tl.full((), K, tl.int32)  # how many ranks equal to the threshold may stay
    if kept != K:
        ties -= tl.where(threshold == 2**31 - 1, 0, count_from(head, ranks, count, threshold + 1))
    above_before, equal_before = 0, 0
    for start in range(0, count, TILE):
        live = start + i < count
        rank = tl.load(ranks + start + i, live, LOWEST)
        above, equal = rank > threshold, live & (rank == threshold)
        both = above.to(tl.int32) + (equal.to(tl.int32) << 16)  # two counts in one scan
        so_far, total = tl.cumsum(both, 0), tl.sum(both, 0)
        equals = equal_before + (so_far >> 16)
        place = above_before + (so_far & 0xFFFF) + tl.minimum(equals, ties) - 1
        tl.store(out + place, start + i, above | (equal & (equals <= ties)))
        above_before, equal_before = above_before + (total & 0xFFFF), equal_before + (total >> 16)
    tl.debug_barrier()


@triton.jit
def indexer_top_k(
    ranks: tl.tensor,
    maxima: tl.tensor,
    pages: tl.tensor,
    owners: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    CAPACITY: tl.constexpr,
    TOP_K: tl.constexpr,
    DIRECT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    t = tl.program_id(0).to(tl.int64)
    count, owner = tl.load(counts + t), tl.load(owners + t)
    ranks += t * CAPACITY
    out += t * TOP_K
    k = tl.arange(0, triton.next_power_of_2(TOP_K))
    entry = k
    if CAPACITY > DIRECT and count > DIRECT:
        # The best K entries lie in the K groups with the best maxima, so one block never walks a long row.
        groups = scratch + t * (TOP_K * (GROUP + 1))
        shortlist = groups + TOP_K
        keep_best(maxima + t * (CAPACITY // GROUP), tl.cdiv(count, GROUP), groups, TOP_K, TILE)
        for start in range(0, TOP_K * GROUP, TILE):
            i = start + tl.arange(0, TILE)
            live = i < TOP_K * GROUP
            tl.store(shortlist + i, tl.load(ranks + tl.load(groups + i // GROUP, live, 0) * GROUP + i % GROUP), live)
        tl.debug_barrier()
        keep_best(shortlist, tl.full((), TOP_K * GROUP, tl.int32), out, TOP_K, TILE)
        place = tl.load(out + k, k < TOP_K, 0)
        entry = tl.load(groups + place // GROUP) * GROUP + place % GROUP
    elif count > TOP_K:
        keep_best(ranks, count, out, TOP_K, TILE)
        entry = tl.load(out + k, k < TOP_K, 0)
    found = k < tl.minimum(count, TOP_K)
    row = tl.load(pages + owner * PAGES + entry // PAGE_ROWS, found, 0) * PAGE_ROWS + entry % PAGE_ROWS
    tl.debug_barrier()
    tl.store(out + k, tl.where(found, row, -1), k < TOP_K)


def select_entries(
    q: Array,
    head_weights: Array,
    rotation: Array,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    top_k: int,
    gpu: Gpu | None,
) -> Array:
    assert gpu is not None and pool.scales is not None
    (tokens, heads, width), pages, scales = q.shape, candidates.pages, pool.scales
    capacity, direct = triton.cdiv(candidates.capacity, KEYS) * KEYS, 2 * top_k * GROUP.value
    sizes = {
        "PAGES": pages.shape[1], "PAGE_ROWS": candidates.page_rows, "CAPACITY": capacity, "TOP_K": top_k,
        "DIRECT": direct,
    }  # fmt: skip

    def select(part: tuple[Array, ...]) -> Array:
        q, head_weights, owners, counts = part

        def integers(columns: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(q), columns), jnp.int32)

        together = max(256 // heads, 1) if len(q) > SHARE_ABOVE else 1
        blocks = triton.cdiv(len(q), together)
        per_sm = 4 if together == 1 else 1  # a block that shares its keys fills an SM
        splits = max(min(per_sm * gpu.sm_count // blocks, capacity // KEYS), 1)
        stages = 3 if together > 1 and gpu.shared_memory > 2**17 else 1
        ranks, maxima = launch(
            indexer_scores, q, head_weights, pool.data, scales, scalar(layer), pages, owners, counts,
            pool.data.shape[1], len(q), out=[integers(capacity), integers(capacity // GROUP.value)],
            grid=(blocks, splits), gpu=gpu, num_warps=8, num_stages=stages,
            HEADS=heads, WIDTH=width, TOKENS=together, KEYS=KEYS, SPLITS=splits, **sizes,
        )  # fmt: skip
        return launch(
            indexer_top_k, ranks, maxima, pages, owners, counts,
            out=[integers(top_k), integers(top_k * (GROUP.value + 1) if capacity > direct else 1)],
            grid=(len(q),), gpu=gpu, num_warps=8, num_stages=1, TILE=4096, **sizes,
        )[0]  # fmt: skip

    block, channels = min(heads, 64), min(width, 128) if tokens > SHARE_ABOVE else 32
    (q,) = launch(
        indexer_queries, q, rotation, jnp.asarray(hadamard_signs(width), q.dtype), out=[q],
        grid=(tokens, heads // block, width // channels), gpu=gpu,
        HEADS=heads, BLOCK=block, WIDTH=width, ROTARY=2 * rotation.shape[2], CHANNELS=channels,
    )  # fmt: skip
    inputs = (q, head_weights, candidates.owners, candidates.counts)
    parts = triton.cdiv(4 * tokens * capacity, SCORE_BYTES)
    if parts == 1:
        return select(inputs)
    padding = [(0, -tokens % parts)]
    split = tuple(jnp.pad(x, padding + [(0, 0)] * (x.ndim - 1)).reshape(parts, -1, *x.shape[1:]) for x in inputs)
    return lax.map(select, split).reshape(-1, top_k)[:tokens]
