"""The compressor in plain JAX, and the description of its groups."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

from pallas_kernels.pools import IndexPool, LatentPool, Layer, Pool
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
    if isinstance(pool, IndexPool) and pool.quantized and pool.hadamard:
        entries = hadamard(entries)
    return pool.write(layer, groups.rows, entries), state


def compress_entries(
    projected: Array,
    state: Array | None,
    groups: Groups,
    gain: Array,
    pool: LatentPool,
    layer: Layer,
    *,
    first_column: int,
    eps: float,
    dtype: DTypeLike,
) -> tuple[Array, LatentPool, Array | None]:
    """Computes `compressor.compress_entries`."""
    width = gain.shape[1]
    if groups.tokens.shape[1] == 1:
        pooled = projected[groups.tokens[:, 0], first_column : first_column + width]
    else:
        assert state is not None
        columns = slice(first_column, first_column + 2 * width)
        earlier, state = lax.optimization_barrier((state[layer, groups.stored, columns], state))
        earlier = jnp.where(groups.stored[..., None] >= 0, earlier, 0)
        members = jnp.where(groups.tokens[..., None] >= 0, projected[groups.tokens, columns], earlier)
        values, gates = jnp.split(members, 2, axis=-1)
        pooled = (jax.nn.softmax(gates, axis=1) * values).sum(1)
    entries = norm(jnp.where(groups.rows[:, None] >= 0, pooled, 0).astype(dtype), gain[layer], eps)
    return entries, pool.write(layer, groups.rows, rotate(entries, groups.rotation)), state


def store_index_keys(
    keys: Array, gain: Array, groups: Groups, pool: IndexPool, layer: Layer, *, eps: float
) -> IndexPool:
    """Computes `compressor.store_index_keys`."""
    keys = rotate(norm(keys, gain[layer], eps), groups.rotation)
    return pool.write(layer, groups.rows, hadamard(keys) if pool.quantized and pool.hadamard else keys)
