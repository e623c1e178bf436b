"""The compressor: each finished group of tokens becomes one cache entry, by a softmax per channel."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.compressor import reference
from pallas_kernels.compressor.reference import Groups
from pallas_kernels.pools import Layer, Pool

__all__ = ["Groups", "compress"]


def compress[P: Pool](
    projected: Float32[Array, "tokens columns"],
    state: Float32[Array, "layers rows columns"],
    groups: Groups,
    ape: Float32[Array, "layers ratio span*width/ratio"],
    gain: Float32[Array, "layers width"],
    pool: P,
    layer: Layer,
    *,
    first_column: int = 0,
    dtype: DTypeLike,
    eps: float = 1e-6,
    backend: str | Backend = "auto",
) -> tuple[P, Float32[Array, "layers rows columns"]]:
    """Writes each group's entry to `pool`.

    From `first_column`, a row of `projected` (this step's tokens) or of `state` (earlier ones) holds a token's values
    and then its gates. A group that spans twice the ratio overlaps: it takes the first half of the channels from the
    earlier tokens and the second half from its own. `dtype` is that of the model's activations.

    The state comes back unchanged. Writing to the returned one orders that write after this read; otherwise XLA
    would copy the whole state.
    """
    backend, width = resolve(backend), gain.shape[1]
    if groups.tokens.shape[1] * width != ape.shape[1] * ape.shape[2]:
        raise ValueError(f"groups of {groups.tokens.shape[1]} rows of width {width} do not fit an ape of {ape.shape}")
    arguments = (projected, state, groups, ape, gain, pool, layer, first_column, eps)
    if backend.pick("compressor", triton=pool.obstacle(dtype, width, backend.gpu)) == "xla":
        return reference.compress(*arguments, dtype)
    from pallas_kernels.compressor import triton

    return triton.compress(*arguments, backend.gpu)
