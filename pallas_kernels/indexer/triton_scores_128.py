"""The indexer's scores for keys of 128 channels, on the bf16 or the FP8 tensor cores.

A program is one warpgroup, and several share an SM: one's sum over the heads overlaps another's product. A thread loads
its own part of the tensor cores' operand, so the keys never pass through shared memory. That leaves the channels in
another order, and the queries take the same.

Queries and keys are FP4 values with a power-of-two scale for every 32. A key is expanded relative to the largest of its
four scales, which is positive and so passes through the ReLU. In bf16 that is exact. In E4M3 it is exact unless the
scales span more than 2**11. A smaller scale then counts as that much, which moves a score by about as little.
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
def _multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies words that each hold two bf16."""
    return tl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, is_pure=False, pack=1)


@triton.jit
def _as_operand(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Casts bits. As impure assembly it hides the joins before it from Triton, which would reorder them."""
    PACK: tl.constexpr = 32 // TYPE.primitive_bitwidth
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bits], TYPE.value, is_pure=False, pack=PACK)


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
def _keys_in_e4m3(words: tl.tensor, low_below: tl.tensor, high_below: tl.tensor) -> tl.tensor:
    """Returns a tile of keys. A byte's two nibbles have scales that lie so many binades below the key's largest."""
    sizes = words & 0x77777777
    signs = _look_up(words, words, 0x3120)  # gathering the sizes swaps the middle two of a word's bytes
    low = _to_e4m3(sizes & 0x0F0F | (sizes >> 12) & 0xF0F0, signs << 4, low_below)
    high = _to_e4m3((sizes >> 4) & 0x0F0F | (sizes >> 16) & 0xF0F0, signs, high_below)
    both = tl.join(low, high)
    even = tl.join(both.to(tl.uint8), (both >> 16).to(tl.uint8))
    codes = tl.join(even, tl.join((both >> 8).to(tl.uint8), (both >> 24).to(tl.uint8)))
    # The axes are: row, warp, quad, lane, word, half, byte
    codes = codes.reshape(2, 4, 8, 4, 4, 2, 4).permute(1, 0, 2, 4, 5, 3, 6).reshape(64, 128)
    return _as_operand(codes, tl.float8e4nv)


@triton.jit
def _to_bf16_pairs(words: tl.tensor, low_factor: tl.tensor, high_factor: tl.tensor) -> tl.tensor:
    """Returns the low nibbles of bytes 0 and 2 as a pair of bf16, joined with the pair of their high nibbles.

    One product moves a nibble's sign to bit 15 and its size to bits 6 to 8, which makes it 2**-126 times its value.
    """
    low = _multiply_pairs((words & 0x000F000F) * 0x1040 & 0x81C081C0, low_factor)
    return tl.join(low, _multiply_pairs((words & 0x00F000F0) * 0x0104 & 0x81C081C0, high_factor))


@triton.jit
def _keys_in_bf16(words: tl.tensor, low_below: tl.tensor, high_below: tl.tensor) -> tl.tensor:
    """Does what `_keys_in_e4m3` does."""
    low_factor = (253 - tl.minimum(low_below, 253)) * 0x00800080  # twice 2**(126 - below)
    high_factor = (253 - tl.minimum(high_below, 253)) * 0x00800080
    pairs = tl.join(_to_bf16_pairs(words, low_factor, high_factor), _to_bf16_pairs(words >> 8, low_factor, high_factor))
    values = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    # The axes are: row, warp, quad, lane, word, half and pair, element
    values = values.reshape(2, 4, 8, 4, 4, 4, 2).permute(1, 0, 2, 4, 5, 3, 6).reshape(64, 128)
    return _as_operand(values, tl.bfloat16)


@triton.jit
def _expand_keys(words: tl.tensor, exponents: tl.tensor, FP8: tl.constexpr) -> tl.tuple:
    """Returns a tile of keys, and each key's scale up to a constant."""
    largest = tl.maximum(exponents & 0xFF, (exponents >> 8) & 0xFF)
    largest = tl.maximum(largest, tl.maximum((exponents >> 16) & 0xFF, exponents >> 24))
    exponents >>= (tl.arange(0, 16)[None, :] // 8 * 8).to(tl.uint32)
    low_below = largest - (exponents & 0xFF)
    high_below = largest - ((exponents >> 16) & 0xFF)
    keys = _keys_in_e4m3(words, low_below, high_below) if FP8 else _keys_in_bf16(words, low_below, high_below)
    return keys, power_of_two(tl.max(largest, 1).reshape(2, 4, 8).permute(1, 0, 2).reshape(64, 1))


@triton.jit
def indexer_scores_128(
    q: tl.tensor, head_weights: tl.tensor, data: tl.tensor, scales: tl.tensor, layer: tl.tensor, pages: tl.tensor,
    owners: tl.tensor, counts: tl.tensor, pool_rows: int, tokens: int, scores: tl.tensor, maxima: tl.tensor,
    HEADS: tl.constexpr, PAGES: tl.constexpr, PAGE_ROWS: tl.constexpr, CAPACITY: tl.constexpr, TOKENS: tl.constexpr,
    SPLITS: tl.constexpr, TOP_K: tl.constexpr, ONE_LEVEL_MAX: tl.constexpr, COLUMNS: tl.constexpr,
    FIRST_COLUMN: tl.constexpr, SPREAD: tl.constexpr, FP8: tl.constexpr,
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
    queries = tl.load(q + head[:, None] * 128 + tl.arange(0, 128)[None, :])
    weights = tl.load(head_weights + head // HEADS * COLUMNS + FIRST_COLUMN + head % HEADS)
    # The axes are: head, half, lane, word, and two of a word's bytes
    if FP8:
        queries, exponents = split_scale(queries, 448.0, 0.0)
        queries = queries.to(tl.float8e4nv).reshape(TOKENS * HEADS, 2, 4, 4, 2, 2).permute(0, 3, 1, 2, 5, 4)
        weights *= power_of_two(exponents)
    else:
        queries = queries.reshape(TOKENS * HEADS, 2, 4, 4, 2, 2).permute(0, 3, 1, 5, 2, 4)
    queries = queries.reshape(TOKENS * HEADS, 128).T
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
            keys, key_scales = _expand_keys(words, key_exponents, FP8)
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
