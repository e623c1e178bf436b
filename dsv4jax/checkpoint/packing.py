"""The device programs of loading. They allocate a weight, and pack a chunk of it into the kernels' layout, in place."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int32

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.source import matrix_arrays
from dsv4jax.parallel.mesh import BY_EXPERT, partition_spec
from pallas_kernels import gemm

type Stacked = Any  # a `gemm.Weight` with the layers on its first axis, or an embedding's array

# Each program runs too briefly to repay tuning, and the hosts of a mesh compile at their own pace.
_COMPILER_OPTIONS = {"xla_gpu_experimental_enable_fusion_autotuner": False, "xla_gpu_shard_autotuning": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packing:
    """Everything that the programs for one weight are specialised on.

    A chunk is what one run of `fill` writes. It is a whole layer, unless `chunk_length` cuts the layer's first axis.

    Attributes:
        shape: The shape of one layer. If the weight has experts, their slots on all devices come first.
        chunk_length: How many expert slots, or rows of a dense table, each device has in a chunk.
    """

    path: str
    format: gemm.Format
    is_embedding: bool
    layers: int
    shape: tuple[int, ...]
    groups: int
    dtype: np.dtype
    mesh: Mesh
    chunk_length: int | None = None

    @classmethod
    def of(cls, spec: WeightSpec, format: gemm.Format, *, mesh: Mesh, dtype: np.dtype, slots: int) -> Self:
        """Describes a weight that is filled a layer at a time. `slots` counts its expert slots, and may be 0."""
        return cls(
            path=spec.path,
            format=format,
            is_embedding=spec.kind == "embedding",
            layers=len(spec.layers),
            shape=(slots, *spec.layer_shape) if slots else spec.layer_shape,
            groups=spec.groups,
            dtype=dtype,
            mesh=mesh,
        )

    @property
    def has_experts(self) -> bool:
        """Says whether the first axis of a layer counts expert slots."""
        return len(self.shape) == 3

    @property
    def chunk_sharding(self) -> NamedSharding:
        """Gives the sharding of a chunk's arrays. A matrix that comes whole goes to every device."""
        if self.has_experts:
            return NamedSharding(self.mesh, BY_EXPERT)
        if self.chunk_length is None:
            return NamedSharding(self.mesh, PartitionSpec())
        axes = tuple(partition_spec(self.path))
        return NamedSharding(self.mesh, PartitionSpec(*(axes if self.is_embedding else axes[1:])))

    @functools.cached_property
    def local_length(self) -> int:
        """Counts the expert slots or rows of one layer that each device is sent."""
        return self.chunk_sharding.shard_shape(self.shape)[0]

    @functools.cached_property
    def piece_arrays(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Describes a piece, which is one device's share of a chunk."""
        return matrix_arrays(self.format, (self.chunk_length or self.local_length, *self.shape[1:]), self.dtype)

    @functools.cached_property
    def piece_bytes(self) -> int:
        """Gives the size of a piece."""
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self.piece_arrays)

    @functools.cached_property
    def chunk_arrays(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Describes a chunk over the whole mesh."""
        shards = self.shape[0] // self.local_length
        return tuple(
            jax.ShapeDtypeStruct((shards * piece.shape[0], *piece.shape[1:]), piece.dtype, sharding=self.chunk_sharding)
            for piece in self.piece_arrays
        )

    @functools.cached_property
    def stacked(self) -> Stacked:
        """Describes the finished weight, with its shardings."""

        def describe(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = leaf.shape if self.is_embedding else (self.layers, *leaf.shape)
            sharding = NamedSharding(self.mesh, partition_spec(self.path, len(shape)))
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(describe, jax.eval_shape(self.pack, matrix_arrays(self.format, self.shape, self.dtype)))

    def pack(self, arrays: tuple[Array, ...]) -> Stacked:
        """Turns arrays in the release's layout into the layout of the finished weight."""
        if self.is_embedding:
            return arrays[0]
        if self.groups:
            arrays = tuple(array.reshape(self.groups, -1, *array.shape[1:]) for array in arrays)
        return gemm.pack(self.format, *arrays)


@functools.partial(jax.jit, static_argnums=0)
def allocate(packings: tuple[Packing, ...]) -> list[Stacked]:
    """Returns the weights that `packings` describe, filled with zeros."""

    def zeros(leaf: jax.ShapeDtypeStruct) -> Array:
        return lax.with_sharding_constraint(jnp.zeros(leaf.shape, leaf.dtype), leaf.sharding)

    return [jax.tree.map(zeros, packing.stacked) for packing in packings]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def fill(packing: Packing, weight: Stacked, chunk: tuple[Array, ...], position: Int32[Array, "2"]) -> Stacked:
    """Packs a chunk into `weight`. The devices exchange nothing.

    Args:
        position: the layer's index in the stack, and the chunk's first expert slot or row on each device.
    """

    def write(weight: Stacked, packed: Stacked, position: Array) -> Stacked:
        def write_leaf(whole: Array, part: Array) -> Array:
            if packing.is_embedding:
                return lax.dynamic_update_slice_in_dim(whole, part, position[1], axis=0)
            if packing.chunk_length is None:
                return lax.dynamic_update_index_in_dim(whole, part, position[0], axis=0)
            start = [position[0], position[1]] + [np.int32(0)] * (whole.ndim - 2)
            return lax.dynamic_update_slice(whole, part[None], start)

        return jax.tree.map(write_leaf, weight, packed)

    on_each_device = functools.partial(jax.shard_map, mesh=packing.mesh, check_vma=False)
    chunk_spec = packing.chunk_sharding.spec
    packed = on_each_device(packing.pack, in_specs=(chunk_spec,), out_specs=chunk_spec)(chunk)
    if packing.chunk_length is None:
        filled = write(weight, packed, position)  # each device keeps its share of a matrix that the tensor axis splits
    else:
        weight_specs = jax.tree.map(lambda leaf: leaf.sharding.spec, packing.stacked)
        in_specs = (weight_specs, chunk_spec, PartitionSpec())
        filled = on_each_device(write, in_specs=in_specs, out_specs=weight_specs)(weight, packed, position)
    return lax.with_sharding_constraint(filled, jax.tree.map(lambda leaf: leaf.sharding, packing.stacked))


@functools.lru_cache(maxsize=256)
def compile_fill(packing: Packing) -> jax.stages.Compiled:
    """Compiles `fill` ahead of its first use. The result takes the arguments after `packing`."""
    position = jax.ShapeDtypeStruct((2,), np.int32)
    return fill.lower(packing, packing.stacked, packing.chunk_arrays, position).compile(_COMPILER_OPTIONS)
