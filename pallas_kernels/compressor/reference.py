"""The compressor in plain JAX, and the description of its groups."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

from pallas_kernels.pools import IndexPool, Layer, Pool
from pallas_kernels.rotary import Rotation, hadamard, norm, rotate


class Groups(NamedTuple):
    """The groups of tokens that a step finishes.

    A member of a group is a token of this step or one from the compressor's state. It is neither if it would lie before
    the start of the sequence.

    Attributes:
        tokens: Each member's row of this step's tokens, or -1.
        stored: Each member's row of the state, or -1.
        rows: The pool row for each group's entry. A row of -1 pads the list.
        rotation: The RoPE angles at each group's first token.
    """

    tokens: Int32[Array, "groups span"]
    stored: Int32[Array, "groups span"]
    rows: Int32[Array, "groups"]
    rotation: Rotation


def compress[P: Pool](
    projected: Array,
    state: Array,
    groups: Groups,
    ape: Array,
    gain: Array,
    pool: P,
    layer: Layer,
    *,
    first_column: int,
    eps: float,
    dtype: DTypeLike,
) -> tuple[P, Array]:
    """Computes `compressor.compress`."""
    _, ratio, channels = ape.shape
    width = gain.shape[1]
    columns = slice(first_column, first_column + 2 * channels)
    is_new = groups.tokens[..., None] >= 0
    is_stored = groups.stored[..., None] >= 0
    earlier, state = lax.optimization_barrier((state[layer, groups.stored, columns], state))
    members = jnp.where(is_new, projected[groups.tokens, columns], jnp.where(is_stored, earlier, 0))
    values, gates = jnp.split(members, 2, axis=-1)
    gates += jnp.tile(ape[layer], (channels // width, 1))
    if channels > width:  # the groups overlap
        values = jnp.concatenate([values[:, :ratio, :width], values[:, ratio:, width:]], 1)
        gates = jnp.concatenate([gates[:, :ratio, :width], gates[:, ratio:, width:]], 1)
    weights = jax.nn.softmax(jnp.where(is_new | is_stored, gates, -1e30), axis=1)
    pooled = (weights * values).sum(1).astype(dtype)
    entries = rotate(norm(pooled, gain[layer], eps), groups.rotation)
    if isinstance(pool, IndexPool) and pool.quantized:
        entries = hadamard(entries)
    return pool.write(layer, groups.rows, entries), state
