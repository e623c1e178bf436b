"""The indexer's scores for a prefill, on the FP8 tensor cores.

Queries and keys are FP4 values with a power-of-two scale for every 32. Relative to the largest of its four scales, such
a vector is exact in E4M3, unless the scales span more than 2**11. A smaller scale of a key counts as that much, which
moves a score by about as little. The largest scales are positive, so they pass through the ReLU.

A program is one warpgroup, and several share an SM: one's sum over the heads overlaps another's product. A thread loads
its own part of the tensor cores' operand, so the keys never pass through shared memory. That leaves the channels in
another order, and the queries take the same.
"""

import triton
import triton.language as tl

from pallas_kernels.indexer.triton_tokens import load_tokens
from pallas_kernels.indexer.triton_top_k import GROUP, LOWEST
from pallas_kernels.triton_rows import power_of_two, split_scale

WIDTH = 128  # of a key


@triton.jit
def _look_up(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Returns the four of eight bytes that the selectors' low four nibbles name."""
    asm: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(asm, "=r,r,r,r", [low, high, selectors], tl.uint32, is_pure=False, pack=1)


@triton.jit
def _as_operand(codes: tl.tensor) -> tl.tensor:
    """Returns bytes as E4M3. As impure assembly it hides the joins before it from Triton, which would reorder them."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [codes], tl.float8e4nv, is_pure=False, pack=4)


@triton.jit
def _to_e4m3(sizes: tl.tensor, signs: tl.tensor, below: tl.tensor) -> tl.tensor:
    """Returns four E2M1 values times 2**(6 - `below`), as E4M3 bytes. `sizes` has nibbles, and `signs` bytes."""
    below = tl.minimum(below, 11)
    return _look_up(0x6C686000 - below * 0x08080800, 0x7C787470 - below * 0x08080808, sizes) | signs & 0x80808080


@triton.jit
def _load_keys(data: tl.tensor, scales: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Loads the 16 words of each key, and beside each word the key's four scales."""
    word = tl.arange(0, 16)[None, :]
    exponents = tl.load(scales.to(tl.pointer_type(tl.uint32)) + rows + 0 * word)
    return tl.load(data.to(tl.pointer_type(tl.uint32)) + rows * 16 + word), exponents


@triton.jit
def _expand_keys(words: tl.tensor, exponents: tl.tensor) -> tl.tuple:
    """Returns a tile of keys in E4M3, and each key's scale up to a constant."""
    largest = tl.maximum(exponents & 0xFF, (exponents >> 8) & 0xFF)
    largest = tl.maximum(largest, tl.maximum((exponents >> 16) & 0xFF, exponents >> 24))
    exponents >>= (tl.arange(0, 16)[None, :] // 8 * 8).to(tl.uint32)
    sizes = words & 0x77777777
    signs = _look_up(words, words, 0x3120)  # gathering the sizes swaps the middle two of a word's bytes
    low = _to_e4m3(sizes & 0x0F0F | (sizes >> 12) & 0xF0F0, signs << 4, largest - (exponents & 0xFF))
    high = _to_e4m3((sizes >> 4) & 0x0F0F | (sizes >> 16) & 0xF0F0, signs, largest - ((exponents >> 16) & 0xFF))
    both = tl.join(low, high)
    even = tl.join(both.to(tl.uint8), (both >> 16).to(tl.uint8))
    codes = tl.join(even, tl.join((both >> 8).to(tl.uint8), (both >> 24).to(tl.uint8)))
    # The axes are: row, warp, quad, lane, word, half, byte
    codes = codes.reshape(2, 4, 8, 4, 4, 2, 4).permute(1, 0, 2, 4, 5, 3, 6).reshape(64, 128)
    return _as_operand(codes), power_of_two(tl.max(largest, 1).reshape(2, 4, 8).permute(1, 0, 2).reshape(64, 1))


@triton.jit
def indexer_scores_fp8(
    q: tl.tensor, head_weights: tl.tensor, data: tl.tensor, scales: tl.tensor, layer: tl.tensor, pages: tl.tensor,
    owners: tl.tensor, counts: tl.tensor, pool_rows: int, tokens: int, scores: tl.tensor, maxima: tl.tensor,
    HEADS: tl.constexpr, PAGES: tl.constexpr, PAGE_ROWS: tl.constexpr, CAPACITY: tl.constexpr, TOKENS: tl.constexpr,
    SPLITS: tl.constexpr, TOP_K: tl.constexpr, ONE_LEVEL_MAX: tl.constexpr, COLUMNS: tl.constexpr,
    FIRST_COLUMN: tl.constexpr, SPREAD: tl.constexpr,
) -> None:  # fmt: skip
    """Does what `indexer_scores` does, up to a constant factor."""
    first_entry = tl.program_id(1) * 64
    STRIDE: tl.constexpr = 64 * SPLITS
    first_row = tl.load(layer).to(tl.int64) * pool_rows
    first_token, token_owners, token_counts = load_tokens(owners, counts, tokens, TOKENS, SPREAD)
    token = (first_token + tl.arange(0, TOKENS)).to(tl.int64)
    pending = token_counts > tl.maximum(TOP_K, first_entry)
    owner = tl.max(tl.where(pending, token_owners, -1), 0)
    if owner < 0:
        return

    head = tl.minimum(first_token.to(tl.int64) * HEADS + tl.arange(0, TOKENS * HEADS), tokens * HEADS - 1)
    queries, exponents = split_scale(tl.load(q + head[:, None] * 128 + tl.arange(0, 128)[None, :]), 448.0, 0.0)
    # The axes are: head, half, lane, word, and two of a word's bytes
    queries = queries.to(tl.float8e4nv).reshape(TOKENS * HEADS, 2, 4, 4, 2, 2).permute(0, 3, 1, 2, 5, 4)
    queries = queries.reshape(TOKENS * HEADS, 128).T
    weights = tl.load(head_weights + head // HEADS * COLUMNS + FIRST_COLUMN + head % HEADS) * power_of_two(exponents)
    i = tl.arange(0, 64)[:, None]
    own_key = i // 8 % 4 * 16 + i // 32 * 8 + i % 8  # the row of the operand that a thread's load stands for

    while owner >= 0:
        active = pending & (token_owners == owner)
        count = tl.max(tl.where(active, token_counts, 0), 0)
        # The keys are loaded a tile ahead, and their pages two.
        table = pages + owner * PAGES
        entry = first_entry + own_key
        page = tl.load(table + entry // PAGE_ROWS, entry < count, 0)
        words, key_exponents = _load_keys(data, scales, first_row + page * PAGE_ROWS + entry % PAGE_ROWS)
        page = tl.load(table + (entry + STRIDE) // PAGE_ROWS, entry + STRIDE < count, 0)
        for start in range(first_entry, count, STRIDE):
            keys, key_scales = _expand_keys(words, key_exponents)
            entry = start + STRIDE + own_key
            words, key_exponents = _load_keys(data, scales, first_row + page * PAGE_ROWS + entry % PAGE_ROWS)
            page = tl.load(table + (entry + STRIDE) // PAGE_ROWS, entry + STRIDE < count, 0)
            logits = tl.dot(keys, queries)
            score = tl.sum((tl.maximum(logits, 0.0) * weights[None, :]).reshape(64, TOKENS, HEADS), 2) * key_scales
            bits = score.to(tl.int32, bitcast=True)
            ordered = tl.where(start + i < token_counts, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), LOWEST)
            tl.store(scores + token * CAPACITY + start + i, ordered, active)
            if CAPACITY > ONE_LEVEL_MAX and count > ONE_LEVEL_MAX:
                group = start // GROUP + tl.arange(0, 64 // GROUP)[:, None]
                group_max = tl.max(ordered.reshape(64 // GROUP, GROUP, TOKENS), 1)
                tl.store(maxima + token * (CAPACITY // GROUP) + group, group_max, active)
        pending &= ~active
        owner = tl.max(tl.where(pending, token_owners, -1), 0)
