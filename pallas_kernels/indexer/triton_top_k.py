"""The indexer's exact top-k in Triton, by radix select: it sorts nothing.

Scores arrive as int32 that compare as the floats did. A program takes one token. It finds the k-th largest score one
bit at a time, by counting the scores that reach a trial threshold, and then compacts the survivors with a prefix sum.

A long row takes two levels, so that one program never reads all of it. The score kernel also writes the maximum of each
group of neighbouring scores. The k best entries must lie in the k groups with the best maxima, so the program selects
those groups first, and then selects among their members.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(16)  # neighbouring scores that one maximum stands for
LOWEST = tl.constexpr(-(2**31))  # below every score


@triton.jit
def to_ordered(score: tl.tensor) -> tl.tensor:
    """Returns an int32 that compares as the float does."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def count_at_least(held: tl.tensor, scores: tl.tensor, count: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Counts the scores that reach `threshold`. The caller keeps the first of them in registers between calls."""
    total = tl.sum((held >= threshold).to(tl.int32), 0)
    if count > held.shape[0]:
        STEP: tl.constexpr = min(held.shape[0], 4096)
        hits = tl.zeros((STEP,), tl.int32)
        for start in range(held.shape[0], count, STEP):
            i = start + tl.arange(0, STEP)
            hits += tl.load(scores + i, i < count, LOWEST) >= threshold
        total += tl.sum(hits, 0)
    return total


@triton.jit
def find_threshold(scores: tl.tensor, count: tl.tensor, K: tl.constexpr, HELD: tl.constexpr) -> tl.tuple:
    """Returns a threshold, and how many scores that equal it are among the K largest. HELD scores stay in registers."""
    i = tl.arange(0, HELD)
    held = tl.load(scores + i, i < count, LOWEST)

    # The search stops as soon as a threshold keeps exactly K.
    threshold = tl.full((), LOWEST, tl.int32)
    kept = count
    bit = tl.full((), 31, tl.int32)
    while (bit >= 0) & (kept != K):
        trial = threshold ^ (1 << bit)
        reached = count_at_least(held, scores, count, trial)
        threshold = tl.where(reached >= K, trial, threshold)
        kept = tl.where(reached >= K, reached, kept)
        bit -= 1
    max_ties = tl.full((), K, tl.int32)
    if kept != K:
        max_ties -= tl.where(threshold == 2**31 - 1, 0, count_at_least(held, scores, count, threshold + 1))
    return threshold, max_ties


@triton.jit
def radix_select(
    scores: tl.tensor, count: tl.tensor, out: tl.tensor, K: tl.constexpr, TILE: tl.constexpr, HELD: tl.constexpr
) -> None:
    """Writes the indices of the K largest of `count` scores to `out`, in rising order. `count` is at least K.

    A row longer than TILE holds up to HELD scores in registers, since every trial would read the others again.
    """
    if HELD > TILE and count > TILE:
        threshold, max_ties = find_threshold(scores, count, K, HELD)
    else:
        threshold, max_ties = find_threshold(scores, count, K, TILE)

    i = tl.arange(0, TILE)
    above_before = 0
    ties_before = 0
    for start in range(0, count, TILE):
        in_row = start + i < count
        score = tl.load(scores + start + i, in_row, LOWEST)
        is_above = score > threshold
        is_tie = in_row & (score == threshold)
        flags = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)  # two counts share one scan
        running = tl.cumsum(flags, 0)
        tile_total = tl.sum(flags, 0)
        ties = ties_before + (running >> 16)
        position = above_before + (running & 0xFFFF) + tl.minimum(ties, max_ties) - 1
        tl.store(out + position, start + i, is_above | (is_tie & (ties <= max_ties)))
        above_before += tile_total & 0xFFFF
        ties_before += tile_total >> 16
    tl.debug_barrier()  # other threads read `out` next


@triton.jit
def indexer_top_k(
    scores: tl.tensor,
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
    ONE_LEVEL_MAX: tl.constexpr,
    TILE: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """Selects one token's entries, and translates them to pool rows through its request's page table."""
    token = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + token)
    owner = tl.load(owners + token)
    scores += token * CAPACITY
    out += token * TOP_K
    k = tl.arange(0, triton.next_power_of_2(TOP_K))
    entry = k  # a token that sees at most TOP_K entries takes them all, and has no scores
    if CAPACITY > ONE_LEVEL_MAX and count > ONE_LEVEL_MAX:
        groups = scratch + token * (TOP_K * (GROUP + 1))
        shortlist = groups + TOP_K
        radix_select(maxima + token * (CAPACITY // GROUP), tl.cdiv(count, GROUP), groups, TOP_K, TILE, HELD)
        for start in range(0, TOP_K * GROUP, TILE):
            i = start + tl.arange(0, TILE)
            mask = i < TOP_K * GROUP
            tl.store(shortlist + i, tl.load(scores + tl.load(groups + i // GROUP, mask, 0) * GROUP + i % GROUP), mask)
        tl.debug_barrier()
        radix_select(shortlist, tl.full((), TOP_K * GROUP, tl.int32), out, TOP_K, TILE, max(HELD // 2, TILE))
        in_shortlist = tl.load(out + k, k < TOP_K, 0)
        entry = tl.load(groups + in_shortlist // GROUP) * GROUP + in_shortlist % GROUP
    elif count > TOP_K:
        radix_select(scores, count, out, TOP_K, TILE, HELD)
        entry = tl.load(out + k, k < TOP_K, 0)
    found = k < tl.minimum(count, TOP_K)
    row = tl.load(pages + owner * PAGES + entry // PAGE_ROWS, found, 0) * PAGE_ROWS + entry % PAGE_ROWS
    tl.debug_barrier()
    tl.store(out + k, tl.where(found, row, -1), k < TOP_K)


@triton.jit
def indexer_top_blocks(
    scores: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    maxima: tl.tensor,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Selects one token's newest block and the best of its others, which are all full. `maxima` is scratch."""
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(tl.load(counts + token), BLOCK)
    out += token * TOP_BLOCKS
    if blocks <= TOP_BLOCKS:  # such a token may have no scores
        for start in range(0, TOP_BLOCKS, TILE):
            k = start + tl.arange(0, TILE)
            tl.store(out + k, tl.where(k < blocks, k, -1), k < TOP_BLOCKS)
    else:
        older = blocks - 1
        tl.store(out + (TOP_BLOCKS - 1), older)
        if TOP_BLOCKS > 1:
            MEMBERS: tl.constexpr = triton.next_power_of_2(BLOCK)
            STEP: tl.constexpr = (2 * TILE + MEMBERS - 1) // MEMBERS
            maxima += token * (CAPACITY // BLOCK)
            member = tl.arange(0, MEMBERS)[None, :]
            for start in range(0, older, STEP):
                block = start + tl.arange(0, STEP)
                is_entry = (block[:, None] < older) & (member < BLOCK)
                members = tl.load(scores + token * CAPACITY + block[:, None] * BLOCK + member, is_entry, LOWEST)
                tl.store(maxima + block, tl.max(members, 1), block < older)
            tl.debug_barrier()
            radix_select(maxima, older, out, TOP_BLOCKS - 1, TILE, TILE)
