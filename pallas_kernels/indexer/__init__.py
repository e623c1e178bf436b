"""The lightning indexer, which selects the compressed KV cache entries that each token attends to.

It scores every entry that a token can see, with small FP4 queries and keys, and keeps the exact top k. The result is a
list of pool rows, as `attention.Keys` takes them.

In V4.1 one layer also keeps each token's best blocks of entries, its candidate pool, and later layers score only those.
"""

from typing import Any

from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.indexer import reference
from pallas_kernels.indexer.reference import Candidates
from pallas_kernels.pools import IndexPool, Layer
from pallas_kernels.rotary import Rotation

__all__ = ["Candidates", "select_entries", "select_entries_and_blocks"]


def select_entries(
    q: Float[Array, "tokens heads width"],
    head_weights: Float32[Array, "tokens columns"],
    rotation: Rotation,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    *,
    top_k: int,
    blocks: Int32[Array, "tokens top_blocks"] | None = None,
    block_size: int = 8,
    fp8: bool = False,
    first_column: int = 0,
    backend: str | Backend = "auto",
) -> Int32[Array, "tokens top_k"]:
    """Selects each token's best entries. An entry's score is the weighted sum over heads of `max(0, q . key)`.

    Args:
        q: The indexer's queries, not yet rotated or quantised.
        head_weights: Holds each head's weight in the score.
        rotation: Each token's RoPE angles.
        pool: The indexer's keys.
        layer: The layer of `pool`.
        candidates: The entries that each token may select, and their pages.
        top_k: The most entries to select.
        blocks: Each token's blocks from `select_entries_and_blocks`. If given, no entry outside them is scored.
        block_size: The entries in one of those blocks.
        fp8: Whether a prefill's scores may come from the FP8 tensor cores. The operands are the same, and the sums have
            fewer bits.
        first_column: Where the heads begin in `head_weights`, so that a wider projection need not be copied.
        backend: The kernels to use.

    Returns:
        The pool rows of the selected entries, in no particular order, followed by -1. The selection is exact, and among
        equal scores the earlier entry wins.
    """
    backend = resolve(backend)
    if blocks is not None:
        if blocks.ndim != 2 or len(blocks) != len(q) or blocks.dtype != "int32":
            raise ValueError(f"blocks must be int32[{len(q)}, top_blocks], not {blocks.dtype}{list(blocks.shape)}")
        _check_blocks(candidates, top_k=top_k, top_blocks=blocks.shape[1], block_size=block_size)
    kept = None  # blocks that cover the capacity drop nothing
    if blocks is not None and blocks.shape[1] * block_size < candidates.capacity:
        kept = candidates.within(blocks, block_size)
    q, head_weights, rotation, pool = lax.stop_gradient((q, head_weights, rotation, pool))  # a choice has no gradient
    own_weights = _own_columns(head_weights, first_column, heads=q.shape[1])
    operands = (rotation, pool, layer)
    if backend.pick("indexer", triton=_unsupported_reason(q, pool, backend)) == "xla":
        return reference.select_entries(q, own_weights, *operands, kept or candidates, top_k=top_k)
    from pallas_kernels.indexer import triton

    gpu = backend.require_gpu()
    return triton.select_entries(
        q, head_weights, *operands, candidates, kept=kept, top_k=top_k, first_column=first_column, fp8=fp8, gpu=gpu
    )


def select_entries_and_blocks(
    q: Float[Array, "tokens heads width"],
    head_weights: Float32[Array, "tokens columns"],
    rotation: Rotation,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    *,
    top_k: int,
    top_blocks: int,
    block_size: int = 8,
    fp8: bool = False,
    first_column: int = 0,
    backend: str | Backend = "auto",
) -> tuple[Int32[Array, "tokens top_k"], Int32[Array, "tokens top_blocks"]]:
    """Does what `select_entries` does, and from the same scores selects each token's `top_blocks` best blocks.

    Block b is the `block_size` entries of a request from b times that. Its score is the largest of those that the token
    can see. The newest block is kept whatever its score, and among equal scores the earlier block wins.

    Returns:
        The result of `select_entries`; and the numbers of the selected blocks, in rising order, followed by -1.
    """
    backend = resolve(backend)
    _check_blocks(candidates, top_k=top_k, top_blocks=top_blocks, block_size=block_size)
    q, head_weights, rotation, pool = lax.stop_gradient((q, head_weights, rotation, pool))
    operands = (q, _own_columns(head_weights, first_column, heads=q.shape[1]), rotation, pool, layer, candidates)
    sizes: dict[str, Any] = {"top_k": top_k, "top_blocks": top_blocks, "block_size": block_size}
    if backend.pick("indexer", triton=_unsupported_reason(q, pool, backend)) == "xla":
        return reference.select_entries_and_blocks(*operands, **sizes)
    from pallas_kernels.indexer import triton

    return triton.select_entries_and_blocks(*operands, **sizes, fp8=fp8, gpu=backend.require_gpu())


def _own_columns(head_weights: Array, first_column: int, *, heads: int) -> Float32[Array, "tokens heads"]:
    if not 0 <= first_column <= head_weights.shape[1] - heads:
        raise ValueError(f"head_weights of shape {head_weights.shape} has no {heads} columns from {first_column}")
    return head_weights[:, first_column : first_column + heads]


def _check_blocks(candidates: Candidates, *, top_k: int, top_blocks: int, block_size: int) -> None:
    """Refuses blocks so few that a token could get fewer entries from them than it would without."""
    if top_blocks < 1 or block_size < 1:
        raise ValueError(f"top_blocks and block_size must be positive, not {top_blocks} and {block_size}")
    fewest = block_size * (top_blocks - 1) + 1  # the newest block may hold one entry
    if top_k > fewest and top_blocks * block_size < candidates.capacity:
        raise ValueError(f"{top_blocks} blocks of {block_size} may hold only {fewest} entries, and top_k is {top_k}")


def _unsupported_reason(q: Array, pool: IndexPool, backend: Backend) -> str | None:
    _, heads, width = q.shape
    if heads < 16 or heads.bit_count() != 1:
        return f"it needs a power of two from 16 heads, not {heads}"
    return pool.unsupported_reason(q.dtype, width, backend.gpu)
