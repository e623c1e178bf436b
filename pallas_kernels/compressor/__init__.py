"""The compressor, which pools each finished group of tokens into one entry of the compressed KV cache.

Every token of a group has a value and a gate for each channel. The entry is the mean of the values, weighted in each
channel by a softmax over the gates. It is then normalised, rotated, quantised and stored, all in one launch.
"""

from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.compressor import reference
from pallas_kernels.compressor.reference import Groups
from pallas_kernels.pools import Layer, Pool

__all__ = ["Groups", "compress"]


def compress[P: Pool](
    projected: Float32[Array, "tokens columns"],
    state: Float32[Array, "layers rows state_columns"],
    groups: Groups,
    ape: Float32[Array, "layers ratio channels"],
    gain: Float32[Array, "layers width"],
    pool: P,
    layer: Layer,
    *,
    first_column: int = 0,
    dtype: DTypeLike,
    eps: float = 1e-6,
    backend: str | Backend = "auto",
) -> tuple[P, Float32[Array, "layers rows state_columns"]]:
    """Computes each group's entry, and writes it to `pool`.

    A group has `ratio` tokens, and then `channels` equals `width`. Or it overlaps the group before it and has twice as
    many tokens and channels: it takes the first half of the channels from the earlier tokens, and the second half from
    its own.

    Args:
        projected: This step's tokens. From `first_column` on, a row holds a token's values and then its gates.
        state: Rows in the same form, for tokens of earlier steps.
        groups: Where each group's tokens are, and where its entry goes.
        ape: The absolute position embedding, which is added to the gates.
        gain: The weights of the entries' RMSNorm.
        pool: A `LatentPool` for attention's entries, or an `IndexPool` for the indexer's keys.
        layer: The layer of `state`, `ape`, `gain` and `pool`.
        first_column: Where this compressor's columns begin, since several may share one projection.
        dtype: The type of the model's activations, to which intermediate results are rounded.
        eps: The epsilon of the RMSNorm.
        backend: The kernels to use.

    Returns:
        The new pool, and the state unchanged. Write new tokens to the returned state: that orders the write after this
        read, where XLA would otherwise copy the whole state.
    """
    backend = resolve(backend)
    width = gain.shape[1]
    span = groups.tokens.shape[1]
    if span * width != ape.shape[1] * ape.shape[2]:
        raise ValueError(f"groups of {span} rows of width {width} do not fit an ape of {ape.shape}")
    operands = (projected, state, groups, ape, gain, pool, layer)
    if backend.pick("compressor", triton=pool.unsupported_reason(dtype, width, backend.gpu)) == "xla":
        return reference.compress(*operands, first_column=first_column, eps=eps, dtype=dtype)
    from pallas_kernels.compressor import triton

    return triton.compress(*operands, first_column=first_column, eps=eps, gpu=backend.require_gpu())
