"""What a supplier of weights must offer, and the arrays in which it hands over a matrix."""

import abc
import threading
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.tables import TableSource
from dsv4jax.model.engram_tables import Rows
from dsv4jax.parallel.mesh import BY_EXPERT, put
from pallas_kernels.gemm import BLOCK, Format


class Source(TableSource, Protocol):
    """Supplies a model's weights, one layer of one weight at a time."""

    def format(self, spec: WeightSpec) -> Format:
        """Returns the format in which `matrix` supplies this weight."""
        ...

    def array(self, spec: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        """Returns one layer of a weight that is not a matrix."""
        ...

    def matrix(self, spec: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        """Returns one layer's arguments for `gemm.pack`, with the experts, if any, on the first axis."""
        ...


@runtime_checkable
class Streamable(Source, Protocol):
    """A source that can also read part of a matrix or an embedding into the caller's memory, from any thread."""

    def streams(self, spec: WeightSpec) -> bool:
        """Says whether `read_into` reads small parts of this weight efficiently."""
        ...

    def read_into(self, spec: WeightSpec, layer: int, indices: Sequence[int] | None, out: Sequence[np.ndarray]) -> None:
        """Fills `out`, which is shaped as `matrix_arrays` says, from one layer of a weight.

        Args:
            indices: which experts to read, or a range of rows of a dense table. None reads a whole matrix.
        """
        ...


class FileWeights(abc.ABC):
    """The base of the `Streamable` sources that read a checkpoint's files. It counts the bytes that they read."""

    def __init__(self, dtype: np.dtype, experts: int):
        self.bytes_read = 0
        self._dtype = dtype
        self._experts = experts
        self._counter_lock = threading.Lock()

    @abc.abstractmethod
    def format(self, spec: WeightSpec) -> Format: ...

    @abc.abstractmethod
    def array(self, spec: WeightSpec, layer: int) -> np.ndarray: ...

    @abc.abstractmethod
    def read_rows(self, spec: WeightSpec, first: int, out: Rows[np.ndarray]) -> None: ...

    @abc.abstractmethod
    def streams(self, spec: WeightSpec) -> bool: ...

    @abc.abstractmethod
    def read_into(
        self, spec: WeightSpec, layer: int, indices: Sequence[int] | None, out: Sequence[np.ndarray]
    ) -> None: ...

    def matrix(self, spec: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        """Reads a whole layer of a weight. The host reads only its own devices' experts, one device's at a time."""
        if not spec.experts:
            return tuple(put(array, sharding) for array in self._read(spec, layer, None))
        shards = []
        for device, index in sharding.addressable_devices_indices_map((spec.experts,)).items():
            assert index is not None
            arrays = self._read(spec, layer, range(spec.experts)[index[0]])
            shards.append(jax.block_until_ready(jax.device_put(arrays, device)))
        return tuple(
            jax.make_array_from_single_device_arrays((spec.experts, *arrays[0].shape[1:]), sharding, list(arrays))
            for arrays in zip(*shards, strict=True)
        )

    def _read(self, spec: WeightSpec, layer: int, experts: range | None) -> list[np.ndarray]:
        shape = spec.layer_shape if experts is None else (len(experts), *spec.layer_shape)
        out = [np.empty(array.shape, array.dtype) for array in matrix_arrays(self.format(spec), shape, self._dtype)]
        self.read_into(spec, layer, experts, out)
        return out

    def _count(self, size: int) -> None:
        with self._counter_lock:
            self.bytes_read += size

    def _check_routing_table(self, name: str, table: np.ndarray) -> None:
        """Refuses a `tid2eid` that names an expert the model lacks, or that a conversion has wiped."""
        outside = table[(table < 0) | (table >= self._experts)]
        if outside.size:
            raise ValueError(f"{name} names expert {outside[0]}, and the model has {self._experts}")
        experts_per_token = table.shape[1]
        same_for_all_tokens = self._experts > experts_per_token and (table == table[0]).all()
        one_expert_each = experts_per_token > 1 and (table == table[:, :1]).all(axis=1).mean() > 0.5
        if same_for_all_tokens or one_expert_each:
            raise ValueError(
                f"{name} is degenerate: its rows are like {table[-1].tolist()}, so it does not spread tokens over the "
                "experts. A conversion probably lost this table; copy it from the original checkpoint"
            )


def matrix_arrays(format: Format, shape: tuple[int, ...], dtype: np.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Describes the arguments of `gemm.pack` for matrices of `shape`. Only a dense matrix has the type `dtype`."""
    *leading, rows, columns = shape

    def array(element: type, *trailing: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*leading, *trailing), element)

    match format:
        case "dense":
            return (jax.ShapeDtypeStruct(shape, dtype),)
        case "fp8":
            return array(np.uint8, rows, columns), array(np.float32, rows // BLOCK, columns // BLOCK)
        case "fp8_32":
            return array(np.uint8, rows, columns), array(np.uint8, rows // 32, columns // 32)
        case "mxfp4":
            return array(np.uint8, rows, columns // 2), array(np.uint8, rows, columns // 32)
        case "nvfp4":
            global_scales = array(np.float32, rows // BLOCK)
            return array(np.uint8, rows, columns // 2), array(np.uint8, rows, columns // 16), global_scales


def layer_sharding(spec: WeightSpec, mesh: Mesh) -> NamedSharding:
    """Returns the sharding of what `Source.matrix` supplies.

    A matrix that the tensor axis splits is packed whole first, so it comes to every device.
    """
    return NamedSharding(mesh, BY_EXPERT if spec.experts else PartitionSpec())
