"""Recognises a stored matrix's format from its tensors, and reads it as `gemm.pack` takes it.

Configs do not state formats reliably, so a matrix is judged by its dtype and by the tensors beside it.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from dsv4jax.checkpoint.safetensors import Tensor
from dsv4jax.config.engram import SCALE_BLOCK
from dsv4jax.model.engram_tables import Rows
from pallas_kernels import gemm
from pallas_kernels.gemm import BLOCK

FLOATS = ("BF16", "F16", "F32", "F64")
_E8M0 = ("F8_E8M0", "U8")
_E8M0_VALUES = np.append(np.exp2(np.arange(255) - 127.0), np.nan).astype(np.float32)
_SCALAR = ((), (1,), (1, 1))


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """The tensors of one matrix.

    Attributes:
        global_scale: NVFP4's scale for the whole matrix.
        divides: Whether the global scale is a divisor, as in compressed-tensors. NVIDIA's is a multiplier.
    """

    format: gemm.Format
    values: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    divides: bool = False

    @property
    def nbytes(self) -> int:
        """Gives the size of the matrix's tensors in their files."""
        return sum(tensor.nbytes for tensor in (self.values, self.scales, self.global_scale) if tensor is not None)

    def read_into(self, out: Sequence[np.ndarray]) -> None:
        """Fills the arguments of `gemm.pack`, and refuses scales that no kernel can apply."""
        self.values.read_into(out[0])
        if self.scales is None:
            return
        if self.format == "fp8":
            scales = self.scales.read()
            out[1][...] = _E8M0_VALUES[scales] if self.scales.dtype in _E8M0 else scales  # one scale is broadcast
        else:
            self.scales.read_into(out[1])
        try:
            gemm.check_scales(self.format, out[1])
        except ValueError as error:
            raise ValueError(f"{self.scales.name}: {error}") from None
        if self.global_scale is not None:
            scale = float(self.global_scale.read().item())
            if not np.isfinite(scale) or (self.divides and scale == 0):
                raise ValueError(f"{self.global_scale.name} must be a finite scale, not {scale}")
            out[2][...] = 1 / scale if self.divides else scale


class TensorFinder:
    """Looks tensors up by release name, checks them against the model, and notes which were never asked for."""

    def __init__(self, tensors: Mapping[str, Tensor]):
        self._tensors = tensors
        self.unused = set(tensors)

    def tensor(self, name: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> Tensor:
        """Returns the tensor `name`, which must have one of `dtypes` and one of `shapes`."""
        if name not in self._tensors:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        tensor = self._tensors[name]
        if tensor.dtype not in dtypes:
            raise ValueError(f"{tensor.name} is {tensor.dtype}, but should be {' or '.join(dtypes)}")
        if tensor.shape not in shapes:
            raise ValueError(f"{tensor.name} has shape {list(tensor.shape)}, but the config implies {list(shapes[0])}")
        self.unused.discard(name)
        return tensor

    def matrix(self, name: str, rows: int, columns: int) -> StoredMatrix:
        """Returns the matrix whose tensors begin with `name`, in whichever format it is stored."""
        weight = self._first_present(f"{name}.weight", f"{name}.weight_packed")
        dtype = self._tensors[weight].dtype if weight in self._tensors else None
        if dtype not in ("F8_E4M3", "I8", "U8"):
            return StoredMatrix("dense", self.tensor(weight, FLOATS, (rows, columns)))
        values = self.tensor(weight, [dtype], (rows, columns if dtype == "F8_E4M3" else columns // 2))
        if rows % BLOCK or columns % BLOCK:
            raise ValueError(f"{values.name} is quantised, so {rows} x {columns} must be whole blocks of {BLOCK}")

        scale = self._first_present(f"{name}.scale", f"{name}.weight_scale")
        if dtype == "F8_E4M3":
            fine_blocks = (rows // 32, columns // 32)
            if scale in self._tensors and self._tensors[scale].shape == fine_blocks:
                return StoredMatrix("fp8_32", values, self.tensor(scale, _E8M0, fine_blocks))
            blocks = (rows // BLOCK, columns // BLOCK)
            return StoredMatrix("fp8", values, self.tensor(scale, (*_E8M0, *FLOATS), blocks, *_SCALAR))

        divides = weight.endswith("_packed")
        global_scale = f"{name}.weight_global_scale" if divides else f"{name}.weight_scale_2"
        has_e4m3_scales = scale in self._tensors and self._tensors[scale].dtype == "F8_E4M3"
        if not has_e4m3_scales and global_scale not in self._tensors:
            return StoredMatrix("mxfp4", values, self.tensor(scale, _E8M0, (rows, columns // 32)))
        return StoredMatrix(
            format="nvfp4",
            values=values,
            scales=self.tensor(f"{name}.weight_scale", ["F8_E4M3"], (rows, columns // 16)),
            global_scale=self.tensor(global_scale, FLOATS, *_SCALAR),
            divides=divides,
        )

    def table(self, name: str, rows: int, width: int) -> Rows[Tensor]:
        """Returns the tensors of one of Engram's tables."""
        values = self.tensor(f"{name}.weight", ["F8_E4M3"], (rows, width))
        return Rows(values, self.tensor(f"{name}.scale", _E8M0, (rows, width // SCALE_BLOCK)))

    def _first_present(self, usual: str, other: str) -> str:
        return other if usual not in self._tensors and other in self._tensors else usual
