"""Supplies weights from a checkpoint's safetensors. Every header is checked before any weight is read."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from dsv4jax.checkpoint.layout import WeightSpec, weight_specs
from dsv4jax.checkpoint.matrices import FLOATS, StoredMatrix, TensorFinder
from dsv4jax.checkpoint.safetensors import Tensor
from dsv4jax.checkpoint.source import FileWeights, matrix_arrays
from dsv4jax.config import Config
from dsv4jax.model.engram_tables import Rows
from pallas_kernels import gemm
from pallas_kernels.gemm import BLOCK

logger = logging.getLogger(__name__)

# These calibrate the quantisation of activations and of the KV cache, for engines that do it with fixed scales.
_ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")
# Text never passes through these. `bias_vl` is the router's bias for image tokens.
_VISION = re.compile(r"(vision|visual|aligner|image|mm_projector|multi_modal_projector)[._]|.*\.bias_vl$")


class StoredWeights(FileWeights):
    """A `Streamable` over tensors that have the release's names.

    Attributes:
        unused: The tensors that the model does not read, although they might change its function.
    """

    def __init__(self, tensors: Mapping[str, Tensor], config: Config, dtype: np.dtype):
        super().__init__(dtype, config.n_routed_experts)
        self._arrays: dict[str, Tensor] = {}
        self._matrices: dict[str, StoredMatrix] = {}
        self._tables: dict[str, Rows[Tensor]] = {}
        self._formats: dict[str, gemm.Format] = {}
        finder = TensorFinder(tensors)
        for spec in weight_specs(config):
            self._find(spec, finder)
        vision = {name for name in finder.unused if _VISION.match(name)}
        if vision:
            logger.warning("The checkpoint loads as text only: its %d tensors for images are not read", len(vision))
        # A vision variant gives the hash layers a bias too, which only image tokens could use.
        hash_biases = {f"layers.{layer.index}.ffn.gate.bias" for layer in config.layers if layer.router == "hash"}
        self.unused = sorted(
            name
            for name in finder.unused - vision - hash_biases
            if not name.startswith("mtp.") and not name.endswith(_ACTIVATION_SCALES)
        )

    def format(self, spec: WeightSpec) -> gemm.Format:
        return self._formats[spec.path]

    def array(self, spec: WeightSpec, layer: int) -> np.ndarray:
        (name,) = spec.parts
        tensor = self._arrays[name.format(l=layer)]
        values = tensor.read()
        self._count(tensor.nbytes)
        if spec.kind == "ids":
            self._check_routing_table(tensor.name, values)
        return values

    def read_rows(self, spec: WeightSpec, first: int, out: Rows[np.ndarray]) -> None:
        table = self._tables[spec.path]
        for tensor, array in zip(table, out, strict=True):
            tensor.rows(first, len(array)).read_into(array)
            self._count(array.nbytes)
        if out.scales.max() == 255:
            raise ValueError(f"{table.scales.name} has a scale of NaN in row {first + out.scales.max(1).argmax()}")

    def streams(self, spec: WeightSpec) -> bool:
        return True

    def read_into(self, spec: WeightSpec, layer: int, indices: Sequence[int] | None, out: Sequence[np.ndarray]) -> None:
        if indices is None:
            self._read_joined(spec, layer=layer, expert=0, out=out)
        elif spec.experts:
            for slot, expert in enumerate(indices):
                self._read_joined(spec, layer=layer, expert=expert, out=[array[slot] for array in out])
        else:
            (name,) = spec.parts
            table = self._arrays[name] if spec.kind == "embedding" else self._matrices[name].values
            rows = table.rows(indices[0], len(indices))
            rows.read_into(out[0])
            self._count(rows.nbytes)

    def _find(self, spec: WeightSpec, finder: TensorFinder) -> None:
        shapes = {
            name.format(l=layer, e=expert): shape
            for layer in spec.layers
            for expert in range(spec.experts or 1)
            for name, shape in spec.parts.items()
        }
        if spec.kind == "matrix":
            matrices = {name: finder.matrix(name, *shape) for name, shape in shapes.items()}
            self._matrices |= matrices
            self._formats[spec.path] = _common_format(spec, {matrix.format for matrix in matrices.values()})
        elif spec.kind == "table":
            ((name, shape),) = shapes.items()
            self._tables[spec.path] = finder.table(name, *shape)
        else:
            dtypes = ("I64", "I32") if spec.kind == "ids" else FLOATS
            self._arrays |= {name: finder.tensor(name, dtypes, shape) for name, shape in shapes.items()}

    def _read_joined(self, spec: WeightSpec, *, layer: int, expert: int, out: Sequence[np.ndarray]) -> None:
        """Reads each part of one matrix into its own rows of `out`."""
        all_rows = len(out[0])
        first = 0
        for name, shape in spec.parts.items():
            matrix = self._matrices[name.format(l=layer, e=expert)]
            end = first + shape[0]
            part = [array[len(array) * first // all_rows : len(array) * end // all_rows] for array in out]
            if matrix.format == self.format(spec):
                matrix.read_into(part)
            else:
                part[0][...] = self._expand(matrix, shape)
            self._count(matrix.nbytes)
            first = end
        out[0][first:] = 0  # the padding

    def _expand(self, matrix: StoredMatrix, shape: tuple[int, ...]) -> np.ndarray:
        arrays = [np.empty(array.shape, array.dtype) for array in matrix_arrays(matrix.format, shape, self._dtype)]
        matrix.read_into(arrays)
        return np.asarray(_dequantize(matrix.format, self._dtype, arrays))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dequantize(format: gemm.Format, dtype: np.dtype, arrays: Sequence[np.ndarray]) -> jax.Array:
    return gemm.dequantize(gemm.pack(format, *arrays), dtype)


def _common_format(spec: WeightSpec, formats: set[gemm.Format]) -> gemm.Format:
    """Returns the one format of a stacked weight. Matrices that cannot share theirs are expanded to floats."""
    rows_in_group = spec.layer_shape[0] // (spec.groups or 1)
    whole_blocks = not spec.padding and rows_in_group % BLOCK == 0
    if formats == {"dense"} or (len(formats) == 1 and whole_blocks):
        return formats.pop()
    logger.warning("%s is expanded to floats: its matrices (%s) cannot be stacked packed", spec.path, sorted(formats))
    return "dense"
