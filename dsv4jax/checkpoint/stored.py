"""Weights from a checkpoint's tensors. Every header is checked before any weight is read."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping

import jax
import numpy as np
from jax.sharding import NamedSharding

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.safetensors import Tensor
from dsv4jax.parallel.mesh import put
from pallas_kernels import gemm

logger = logging.getLogger(__name__)

BLOCK = 128  # rows that share an FP8 scale, or an NVFP4 global scale once packed
_FLOATS = ("BF16", "F16", "F32", "F64")


@dataclasses.dataclass(frozen=True)
class _Matrix:
    format: gemm.Format
    values: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None

    def read(self) -> tuple[np.ndarray, ...]:
        """As `gemm.pack` takes them."""
        values = self.values.read()
        if self.scales is None:
            return (values,)
        scales = self.scales.read()
        if self.format == "fp8":
            if scales.dtype == np.uint8:
                scales = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
            scales = scales.astype(np.float32)
        try:
            gemm.check_scales(self.format, scales)
        except ValueError as error:
            raise ValueError(f"{self.scales.name}: {error}") from None
        if self.global_scale is None:
            return values, scales
        return values, scales, np.full(len(values) // BLOCK, self.global_scale.read().item(), np.float32)


class StoredWeights:
    """A `Source` for `assemble`."""

    def __init__(
        self, tensors: Mapping[str, Tensor], weight_specs: Iterable[WeightSpec], experts: int, dtype: np.dtype
    ):
        self._tensors, self._unused, self._experts, self._dtype = tensors, set(tensors), experts, dtype
        self._matrices: dict[str, _Matrix] = {}
        self._formats: dict[str, gemm.Format] = {}
        for stack in weight_specs:
            named = [
                (name.format(l=layer, e=expert), shape)
                for layer in stack.layers
                for expert in range(stack.experts or 1)
                for name, shape in stack.parts.items()
            ]
            if stack.kind == "matrix":
                self._matrices |= {name: self._find_matrix(name, *shape) for name, shape in named}
                self._formats[stack.path] = _common_format(stack, {self._matrices[name].format for name, _ in named})
            else:
                for name, shape in named:
                    self._find(name, ("I64", "I32") if stack.kind == "ids" else _FLOATS, shape)

    @property
    def unused(self) -> list[str]:
        """Tensors that this model has no place for. Activation scales, and an unwanted drafter, are left unread."""
        return sorted(n for n in self._unused if not n.startswith("mtp.") and not n.endswith(".input_scale"))

    def format(self, stack: WeightSpec) -> gemm.Format:
        return self._formats[stack.path]

    def array(self, stack: WeightSpec, layer: int) -> np.ndarray:
        (name,) = stack.parts
        tensor = self._tensors[name.format(l=layer)]
        values = tensor.read()
        if stack.kind == "ids" and (outside := values[(values < 0) | (values >= self._experts)]).size:
            raise ValueError(f"{tensor.name} names expert {outside[0]}, and the model has {self._experts}")
        return values

    def matrix(self, stack: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        if not stack.experts:
            return tuple(put(array, sharding) for array in self._joined(stack, layer, 0))
        shards = []
        for device, index in sharding.addressable_devices_indices_map((stack.experts,)).items():
            assert index is not None
            matrices = [self._joined(stack, layer, expert) for expert in range(stack.experts)[index[0]]]
            shards.append([jax.device_put(np.stack(arrays), device) for arrays in zip(*matrices, strict=True)])
        return tuple(
            jax.make_array_from_single_device_arrays((stack.experts, *arrays[0].shape[1:]), sharding, list(arrays))
            for arrays in zip(*shards, strict=True)
        )

    def _joined(self, stack: WeightSpec, layer: int, expert: int) -> tuple[np.ndarray, ...]:
        parts = []
        for name in stack.parts:
            matrix = self._matrices[name.format(l=layer, e=expert)]
            arrays = matrix.read()
            if self.format(stack) != matrix.format:
                arrays = (np.asarray(gemm.dequantize(gemm.pack(matrix.format, *arrays), self._dtype)),)
            parts.append((arrays[0].astype(self._dtype, copy=False),) if self.format(stack) == "dense" else arrays)
        if stack.padding:
            parts.append((np.zeros((stack.padding, stack.layer_shape[1]), self._dtype),))
        return tuple(np.concatenate(arrays) if len(arrays) > 1 else arrays[0] for arrays in zip(*parts, strict=True))

    def _find(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        tensor = self._tensors[name]
        if tensor.dtype not in dtypes:
            raise ValueError(f"{tensor.name} is {tensor.dtype}, but should be {' or '.join(dtypes)}")
        if tensor.shape not in shapes:
            raise ValueError(f"{tensor.name} has shape {list(tensor.shape)}, but the config implies {list(shapes[0])}")
        self._unused.discard(name)
        return tensor

    def _find_matrix(self, name: str, rows: int, columns: int) -> _Matrix:
        """The format comes from the tensor's dtype and its siblings: configs do not state it reliably."""
        weight = f"{name}.weight"
        dtype = self._tensors[weight].dtype if weight in self._tensors else None
        if dtype not in ("F8_E4M3", "I8", "U8"):
            return _Matrix("dense", self._find(weight, _FLOATS, (rows, columns)))
        values = self._find(weight, (dtype,), (rows, columns if dtype == "F8_E4M3" else columns // 2))
        if rows % BLOCK or columns % BLOCK:
            raise ValueError(f"{values.name} is quantised, so {rows} x {columns} must be whole blocks of {BLOCK}")
        if dtype == "F8_E4M3":
            blocks = (rows // BLOCK, columns // BLOCK)
            return _Matrix("fp8", values, self._find(f"{name}.scale", ("F8_E8M0", "U8", *_FLOATS), blocks))
        if f"{name}.weight_scale" in self._tensors or f"{name}.weight_scale_2" in self._tensors:
            scales = self._find(f"{name}.weight_scale", ("F8_E4M3",), (rows, columns // 16))
            return _Matrix("nvfp4", values, scales, self._find(f"{name}.weight_scale_2", _FLOATS, (), (1,)))
        return _Matrix("mxfp4", values, self._find(f"{name}.scale", ("F8_E8M0", "U8"), (rows, columns // 32)))


def _common_format(stack: WeightSpec, formats: set[gemm.Format]) -> gemm.Format:
    """A stack has one format, so matrices that cannot share theirs are expanded."""
    whole_blocks = not stack.padding and stack.layer_shape[0] // (stack.groups or 1) % BLOCK == 0
    if formats == {"dense"} or (len(formats) == 1 and whole_blocks):
        return formats.pop()
    logger.warning("%s is expanded to floats: its matrices (%s) cannot be stacked packed", stack.path, sorted(formats))
    return "dense"
