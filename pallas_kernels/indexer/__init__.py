"""The indexer: scores a request's compressed entries for each token, and keeps the best."""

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
    """The pool rows of each token's best entries, in no particular order, followed by -1.

    `q` is not yet rotated or quantised. An entry scores the weighted sum over heads of max(0, q . key).
    The selection is exact, and among equal scores the earlier entry wins.
    """
    backend, (_, heads, width) = resolve(backend), q.shape
    obstacle = pool.obstacle(q.dtype, width, backend.gpu)
    if heads < 16 or heads & (heads - 1):
        obstacle = f"it needs a power of two from 16 heads, not {heads}"
    arguments = (q, head_weights, rotation, pool, layer, candidates, top_k)
    if backend.pick("indexer", triton=obstacle) == "xla":
        return reference.select_entries(*arguments)
    from pallas_kernels.indexer import triton

    return triton.select_entries(*arguments, backend.gpu)
