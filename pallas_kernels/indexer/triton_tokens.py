"""Which tokens a block of the indexer's score kernels takes."""

import triton
import triton.language as tl


@triton.jit
def load_tokens(
    owners: tl.tensor, counts: tl.tensor, tokens: int, TOKENS: tl.constexpr, SPREAD: tl.constexpr
) -> tl.tuple:
    """Returns the first of the block's TOKENS tokens, their requests, and how many entries it scores for each.

    A prefill step begins with its decodes, which share no keys. A block that scored TOKENS of them in turn would hold
    up the whole launch, so the first SPREAD groups of tokens get a block for each request that they may have.
    """
    block = tl.program_id(0)
    is_spread = block < SPREAD * TOKENS
    first_token = tl.where(is_spread, block // TOKENS, block - SPREAD * (TOKENS - 1)) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    token_counts = tl.load(counts + token, token < tokens, 0)
    token_owners = tl.load(owners + token, token < tokens, -1)
    if TOKENS > 1:
        same_request = token_owners[:, None] == token_owners[None, :]
        first_of_request = tl.min(tl.where(same_request, tl.arange(0, TOKENS)[None, :], TOKENS), 1)
        token_counts = tl.where(is_spread & (first_of_request != block % TOKENS), 0, token_counts)
    return first_token, token_owners, token_counts
