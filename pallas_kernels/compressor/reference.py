from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

from pallas_kernels.pools import IndexPool, Layer, Pool
from pallas_kernels.rotary import Rotation, hadamard, norm, rotate


class Groups(NamedTuple):
    """The groups that a step finishes. A member is in `tokens`, in `stored`, or in neither if it precedes the start."""

    tokens: Int32[Array, "groups span"]  # rows of this step, or -1
    stored: Int32[Array, "groups span"]  # rows of the state, or -1
    rows: Int32[Array, "groups"]  # of the pool; -1 pads the list
    rotation: Rotation  # at each group's first token


def compress[P: Pool](
    projected: Array,
    state: Array,
    groups: Groups,
    ape: Array,
    gain: Array,
    pool: P,
    layer: Layer,
    first_column: int,
    eps: float,
    dtype: DTypeLike,
) -> tuple[P, Array]:
    (_, ratio, channels), width = ape.shape, gain.shape[1]
    columns = slice(first_column, first_column + 2 * channels)
    new, old = groups.tokens[..., None] >= 0, groups.stored[..., None] >= 0
    earlier, state = lax.optimization_barrier((state[layer, groups.stored, columns], state))
    members = jnp.where(new, projected[groups.tokens, columns], jnp.where(old, earlier, 0))
    values, gates = jnp.split(members, 2, axis=-1)
    gates += jnp.tile(ape[layer], (channels // width, 1))
    if channels > width:
        values, gates = (jnp.concatenate([x[:, :ratio, :width], x[:, ratio:, width:]], 1) for x in (values, gates))
    pooled = (jax.nn.softmax(jnp.where(new | old, gates, -1e30), axis=1) * values).sum(1).astype(dtype)
    entries = rotate(norm(pooled, gain[layer], eps), groups.rotation)
    if isinstance(pool, IndexPool) and pool.quantized:
        entries = hadamard(entries)
    return pool.write(layer, groups.rows, entries), state
