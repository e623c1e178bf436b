"""The lightning indexer, which selects the compressed KV cache entries that each token attends to.

It scores every entry that a token can see, with small FP4 queries and keys, and keeps the exact top k. The result is a
list of pool rows, as `attention.Keys` takes them.
"""

from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.indexer import reference
from pallas_kernels.indexer.reference import Candidates
from pallas_kernels.pools import IndexPool, Layer
from pallas_kernels.rotary import Rotation

__all__ = ["Candidates", "select_entries"]


def select_entries(
    q: Float[Array, "tokens heads width"],
    head_weights: Float32[Array, "tokens heads"],
    rotation: Rotation,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    *,
    top_k: int,
    backend: str | Backend = "auto",
) -> Int32[Array, "tokens top_k"]:
    """Selects each token's best entries. An entry's score is the weighted sum over heads of `max(0, q . key)`.

    Args:
        q: The indexer's queries, not yet rotated or quantised.
        head_weights: Each head's weight in the score.
        rotation: Each token's RoPE angles.
        pool: The indexer's keys.
        layer: The layer of `pool`.
        candidates: The entries that each token may select, and their pages.
        top_k: The most entries to select.
        backend: The kernels to use.

    Returns:
        The pool rows of the selected entries, in no particular order, followed by -1. The selection is exact, and among
        equal scores the earlier entry wins.
    """
    backend = resolve(backend)
    _, heads, width = q.shape
    reason = pool.unsupported_reason(q.dtype, width, backend.gpu)
    if heads < 16 or heads.bit_count() != 1:
        reason = f"it needs a power of two from 16 heads, not {heads}"
    operands = (q, head_weights, rotation, pool, layer, candidates)
    if backend.pick("indexer", triton=reason) == "xla":
        return reference.select_entries(*operands, top_k=top_k)
    from pallas_kernels.indexer import triton

    return triton.select_entries(*operands, top_k=top_k, gpu=backend.require_gpu())
