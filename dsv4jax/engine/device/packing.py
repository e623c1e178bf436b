"""Packs named 32-bit arrays into one int32 array, so that they cross between host and device in one transfer."""

import dataclasses
import itertools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32


@dataclasses.dataclass(frozen=True)
class Field:
    """The shape and type of one packed array, and the value that it holds where there is only padding."""

    shape: tuple[int, ...] = ()
    dtype: type[np.int32 | np.float32] = np.int32
    padding: int | np.ndarray = 0


class Layout[T]:
    """Maps between a named tuple of arrays and the last axis of one int32 array.

    The packed array may have leading axes, which every field then has too. The host and the device share a layout,
    so neither refers to a field by its offset.

    Args:
        record: The named tuple's class.
        **fields: A `Field` for each of its members. A member may also be a tuple of `Field`s, or None if it is unused.
    """

    def __init__(self, record: type[T], **fields: Any):
        self._fields, self._structure = jax.tree.flatten(record(**fields))
        offsets = [0, *itertools.accumulate(math.prod(field.shape) for field in self._fields)]
        self._slices = [slice(start, end) for start, end in itertools.pairwise(offsets)]
        self.size = offsets[-1]

    def padding(self, *leading: int) -> Int32[np.ndarray, "*leading size"]:
        """Returns a new packed array on the host, in which every field holds its padding value."""
        packed = np.empty((*leading, self.size), np.int32)
        for field, view in zip(self._fields, jax.tree.leaves(self.unpack(packed)), strict=True):
            view[...] = field.padding
        return packed

    def unpack(self, packed: Int32[Array | np.ndarray, "*leading size"]) -> T:
        """Returns the fields of a packed array. Those of a NumPy array are views, so writing to them packs."""
        leading = packed.shape[:-1]
        if packed.shape[-1] != self.size:
            raise ValueError(f"the layout has {self.size} words, but the array's shape is {packed.shape}")
        arrays = []
        for field, columns in zip(self._fields, self._slices, strict=True):
            array = packed[..., columns].reshape(leading + field.shape)
            arrays.append(array if field.dtype is np.int32 else array.view(field.dtype))
        return jax.tree.unflatten(self._structure, arrays)

    def pack(self, record: T) -> Int32[Array, "*leading size"]:
        """Joins the fields of `record` on the device."""
        pieces = []
        for field, array in zip(self._fields, jax.tree.leaves(record), strict=True):
            chex.assert_shape(array, (..., *field.shape))
            chex.assert_type(array, field.dtype)
            leading = array.shape[: array.ndim - len(field.shape)]
            pieces.append(array.view(jnp.int32).reshape(*leading, math.prod(field.shape)))
        return jnp.concatenate(pieces, axis=-1)
