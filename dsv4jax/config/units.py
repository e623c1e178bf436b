"""The sizes in which KV cache memory is allocated."""

# A page holds the compressed entries and indexer keys of this many positions, for every layer.
PAGE_TOKENS = 256
# A window block holds the sliding-window keys of this many positions, and the compressor state after the last of them.
WINDOW_BLOCK_TOKENS = 128
# A step may write this many draft tokens past the last position that proves right.
MAX_DRAFT_TOKENS = 8


def cdiv(numerator: int, denominator: int) -> int:
    """Divides, and rounds up."""
    return -(-numerator // denominator)
