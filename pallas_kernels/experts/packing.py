"""Packed rows, in which a token travels to other devices together with its choices of experts.

A row holds the token, then its slots, then its weights, and zeros up to a whole number of cache lines. Slots and
weights are padded to a power of two, and written as three pieces that add up to them. A bit cast would have no
gradient, and could give a NaN, whose bits XLA need not keep.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.derivatives import differentiable, vjp_of

PIECES = 3  # a float32 is exactly the sum of three bfloat16s
# Every program of dispatch reads all the choices. Past this many rows, unpacking them first is quicker.
MAX_READ_IN_PLACE = 256
_ALIGNMENT = 64  # in elements


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """How a device reads the choices in the packed rows that it has received.

    Attributes:
        first_slots: For the rows of each sender, the slot that this device calls expert 0.
        start: The column at which the choices begin.
        k: The choices of a token.
    """

    first_slots: Int32[Array, " senders"]
    start: int = dataclasses.field(metadata={"static": True})
    k: int = dataclasses.field(metadata={"static": True})


def padded(k: int) -> int:
    """Returns the columns of one piece of a token's `k` slots, or of its weights."""
    return 1 << (k - 1).bit_length()


def row_width(token_width: int, k: int) -> int:
    """Returns the columns of a packed row."""
    used = token_width + 2 * PIECES * padded(k)
    return used + -used % _ALIGNMENT


def pack(
    x: Float[Array, "T D"],
    slots: Int32[Array, "T k"],
    weights: Float32[Array, "T k"],
    packed: Float[Array, "T width"] | None = None,
) -> Float[Array, "T width"]:
    """Returns the packed rows. If the router's kernel has made them already, this gives `packed` its gradient."""
    if packed is not None:
        with_gradient = differentiable(lambda *operands: operands[-1], vjp_of(lambda *operands: pack(*operands[:-1])))
        return with_gradient(x, slots, weights, lax.stop_gradient(packed))
    info = jnp.finfo(x.dtype)
    k = slots.shape[1]
    columns = [x]
    for values, padding in ((slots.astype(jnp.float32), -1), (weights, 0)):
        values = jnp.pad(values, ((0, 0), (0, padded(k) - k)), constant_values=padding)
        for _ in range(PIECES):
            piece = lax.reduce_precision(values, info.nexp, info.nmant)  # XLA may drop a cast there and back
            columns.append(piece.astype(x.dtype))
            values = values - piece
    unused = row_width(x.shape[1], k) - sum(part.shape[1] for part in columns)
    return jnp.concatenate([*columns, jnp.zeros((len(x), unused), x.dtype)], axis=1)


def unpack(rows: Float[Array, "T width"], packing: Packing, groups: int) -> Float32[Array, "T 2 k"]:
    """Returns the rows' choices as `routed_experts` takes them, for a device with `groups` experts."""
    starts = range(packing.start, rows.shape[1], padded(packing.k))
    pieces = [rows[:, start : start + packing.k].astype(jnp.float32) for start in starts[: 2 * PIECES]]
    slots, weights = (high + (middle + low) for high, middle, low in (pieces[:PIECES], pieces[PIECES:]))
    experts = slots - jnp.repeat(packing.first_slots, len(rows) // len(packing.first_slots))[:, None]
    return jnp.stack([jnp.where((experts >= 0) & (experts < groups), experts, -1), weights], axis=1)
