"""The indexer's scores on the bf16 tensor cores, for keys of any width. The keys pass through shared memory."""

import triton
import triton.language as tl

from pallas_kernels.indexer.triton_tokens import load_tokens
from pallas_kernels.indexer.triton_top_k import GROUP, LOWEST, to_ordered


@triton.jit
def expand_keys(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Converts the E2M1 codes in the low four bits of `codes` [keys, n] to bf16. `exponents` is [keys, n / 32]."""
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
    scores: tl.tensor,
    maxima: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    CAPACITY: tl.constexpr,
    TOKENS: tl.constexpr,
    SPREAD: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    ONE_LEVEL_MAX: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
) -> None:
    """Scores every SPLITS-th tile of entries for TOKENS neighbouring tokens.

    It writes the scores as int32 that compare as the floats do, and the maximum of every GROUP of them.
    """
    split = tl.program_id(1)
    first_row = tl.load(layer).to(tl.int64) * pool_rows
    first_token, token_owners, token_counts = load_tokens(owners, counts, tokens, TOKENS, SPREAD)
    token = (first_token + tl.arange(0, TOKENS)).to(tl.int64)
    if TOKENS > 1 and tl.max(token_counts, 0) <= TOP_K:
        return
    head = first_token.to(tl.int64) * HEADS + tl.arange(0, TOKENS * HEADS)[None, :]
    byte = tl.arange(0, WIDTH // 2)
    is_head = head < tokens * HEADS
    scale_block = tl.arange(0, WIDTH // 64)[None, :]
    weights = tl.load(head_weights + head // HEADS * COLUMNS + FIRST_COLUMN + head % HEADS, is_head)

    # The tokens may belong to several requests, which take turns. A token that keeps all its entries needs no scores.
    pending = token_counts > tl.maximum(TOP_K, split * KEYS)
    owner = tl.max(tl.where(pending, token_owners, -1), 0)
    if owner < 0:
        return
    # A key's byte holds a channel from each half of the width, so the queries come in halves too.
    q_low = tl.load(q + head * WIDTH + byte[:, None], is_head, 0.0)
    q_high = tl.load(q + head * WIDTH + byte[:, None] + WIDTH // 2, is_head, 0.0)
    while owner >= 0:
        active = pending & (token_owners == owner)
        count = tl.max(tl.where(active, token_counts, 0), 0)
        for start in range(split * KEYS, count, SPLITS * KEYS):
            entry = start + tl.arange(0, KEYS)
            page = tl.load(pages + owner * PAGES + entry // PAGE_ROWS, entry < count, 0)
            row = (first_row + page * PAGE_ROWS + entry % PAGE_ROWS)[:, None]
            codes = tl.load(data + row * (WIDTH // 2) + byte[None, :])
            row_scales = scales + row * (WIDTH // 32) + scale_block
            low_scales = tl.load(row_scales)
            high_scales = tl.load(row_scales + WIDTH // 64)
            keys_high = expand_keys(codes >> 4, high_scales)
            keys_low = expand_keys(codes, low_scales)
            logits = tl.dot(keys_high, q_high, tl.dot(keys_low, q_low))
            score = tl.sum((tl.maximum(logits, 0.0) * weights).reshape(KEYS, TOKENS, HEADS), 2)
            ordered = tl.where(entry[:, None] < token_counts, to_ordered(score), LOWEST)
            tl.store(scores + token * CAPACITY + entry[:, None], ordered, active)
            if CAPACITY > ONE_LEVEL_MAX:
                group = start // GROUP + tl.arange(0, KEYS // GROUP)[:, None]
                group_max = tl.max(ordered.reshape(KEYS // GROUP, GROUP, TOKENS), 1)
                tl.store(maxima + token * (CAPACITY // GROUP) + group, group_max, active)
        pending &= ~active
        owner = tl.max(tl.where(pending, token_owners, -1), 0)
