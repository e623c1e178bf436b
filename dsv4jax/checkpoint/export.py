"""Writes weights under the release's names, in its safetensors formats."""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from jax.sharding import Mesh
from safetensors import SafetensorError
from safetensors.numpy import save_file

from dsv4jax.checkpoint.folder import write_json
from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.safetensors import INDEX
from dsv4jax.checkpoint.source import Source, layer_sharding
from dsv4jax.checkpoint.tables import read_pieces, table_bytes
from dsv4jax.config import Config
from dsv4jax.config.engram import SCALE_BLOCK
from pallas_kernels.gemm import Format

type NamedTensor = tuple[str, np.ndarray]

SHARD_BYTES = 2**32  # the host holds one shard
_BF16 = ml_dtypes.bfloat16
_E4M3 = ml_dtypes.float8_e4m3fn
_E8M0 = ml_dtypes.float8_e8m0fnu


@dataclasses.dataclass(frozen=True)
class TableFile:
    """One of Engram's tables, which fills a shard of its own and is never in memory whole."""

    spec: WeightSpec
    source: Source

    @property
    def names(self) -> list[str]:
        """The names of the table's values and of its scales."""
        (name,) = self.spec.parts
        return [f"{name.format(l=self.spec.layers[0])}.{suffix}" for suffix in ("weight", "scale")]

    def write(self, file: Path) -> None:
        """Writes the shard a piece at a time, which the safetensors package cannot do."""
        rows, width = self.spec.layer_shape
        values, scales = self.names
        split = rows * width
        end = table_bytes(self.spec)
        header = {
            "__metadata__": {"format": "pt"},
            values: {"dtype": "F8_E4M3", "shape": [rows, width], "data_offsets": [0, split]},
            scales: {"dtype": "F8_E8M0", "shape": [rows, width // SCALE_BLOCK], "data_offsets": [split, end]},
        }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with file.open("wb") as stream:
            data_start = stream.write(len(text).to_bytes(8, "little") + text)
            for first, piece in read_pieces(self.spec, self.source):
                for start, array in zip((0, split), piece, strict=True):
                    stream.seek(data_start + start + first * array.shape[1])
                    stream.write(array.data)


def config_fields(config: Config, specs: Sequence[WeightSpec], source: Source) -> dict[str, Any]:
    """Returns what the release's config.json says about formats. `load` goes by the tensors, but other programs not."""
    if all(source.format(spec) == "dense" for spec in specs if spec.kind == "matrix"):
        return {}
    scheme = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [config.architecture.fp8_block] * 2,
        "activation_scheme": "dynamic",
    }
    experts = _expert_format(specs, source)
    if experts == "nvfp4":
        scheme |= {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION"}
    expert_dtype = {"dense": "bf16", "fp8": "fp8", "fp8_32": "fp8"}.get(experts, "fp4")
    if config.is_v41:
        return {"quantization_config": scheme | {"expert_dtype": expert_dtype}}
    return {"quantization_config": scheme, "expert_dtype": expert_dtype}


def release_tensors(
    specs: Sequence[WeightSpec], source: Source, mesh: Mesh, advance: Callable[[int], None] = lambda _: None
) -> Iterator[NamedTensor | TableFile]:
    """Yields the release's tensors, and reads the source only as far as it is iterated.

    Args:
        advance: is called with 1 after each layer of each weight.
    """
    float_scales = _expert_format(specs, source) == "fp8"  # as in the Base releases
    for spec in specs:
        for layer in spec.layers:
            if spec.kind == "matrix":
                arrays = [np.asarray(array) for array in source.matrix(spec, layer, layer_sharding(spec, mesh))]
                for name, part in _parts(spec, layer, arrays):
                    yield from _matrix_tensors(name, part, format=source.format(spec), float_scales=float_scales)
            elif spec.kind == "table":
                yield TableFile(spec, source)
            else:
                (name,) = spec.parts
                values = np.asarray(source.array(spec, layer)).astype(np.int64 if spec.kind == "ids" else np.float32)
                yield name.format(l=layer), _narrow(values, _BF16) if name.endswith("weight") else values
            advance(1)


def write_shards(folder: Path, tensors: Iterable[NamedTensor | TableFile]) -> None:
    """Writes tensors as safetensors shards, with their index. No `.partial` file outlives the call."""
    names_by_file: dict[Path, list[str]] = {}
    total_bytes = 0
    try:
        for shard in _fill_shards(tensors):
            partial = folder / f"model-{len(names_by_file) + 1:05d}.partial"
            names_by_file[partial] = shard.names if isinstance(shard, TableFile) else list(shard)
            total_bytes += _write_shard(partial, shard)
        weight_map: dict[str, str] = {}
        for partial, names in names_by_file.items():  # a shard's name holds the count, which is known only now
            file = partial.rename(folder / f"{partial.stem}-of-{len(names_by_file):05d}.safetensors")
            weight_map |= dict.fromkeys(names, file.name)
    finally:
        for partial in names_by_file:
            partial.unlink(missing_ok=True)
    write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    for name in set(weight_map.values()):
        shutil.copymode(folder / INDEX, folder / name)  # safetensors makes files that only their owner can read


def _expert_format(specs: Sequence[WeightSpec], source: Source) -> Format:
    return source.format(next(spec for spec in specs if spec.experts))


def _narrow(values: np.ndarray, dtype: type) -> np.ndarray:
    """Returns the values in the release's `dtype` if that loses nothing, and otherwise as they are."""
    narrowed: np.ndarray = values.astype(dtype)
    return narrowed if np.array_equal(narrowed.astype(values.dtype), values) else values


def _parts(spec: WeightSpec, layer: int, arrays: Sequence[np.ndarray]) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Cuts one layer of a weight into the release's matrices, and yields the name and the arrays of each."""
    all_rows = spec.layer_shape[0]
    for expert in range(spec.experts or 1):
        joined = [array[expert] for array in arrays] if spec.experts else arrays
        first = 0
        for name, shape in spec.parts.items():
            end = first + shape[0]
            part = [array[len(array) * first // all_rows : len(array) * end // all_rows] for array in joined]
            yield name.format(l=layer, e=expert), part
            first = end


def _matrix_tensors(
    name: str, arrays: Sequence[np.ndarray], *, format: Format, float_scales: bool
) -> Iterator[NamedTensor]:
    values, *scales = arrays
    match format:
        case "dense":
            yield f"{name}.weight", _narrow(values, _BF16)
        case "fp8":
            yield f"{name}.weight", values.view(_E4M3)
            yield f"{name}.scale", scales[0] if float_scales else _narrow(scales[0], _E8M0)
        case "fp8_32":
            yield f"{name}.weight", values.view(_E4M3)
            yield f"{name}.scale", scales[0].view(_E8M0)
        case "mxfp4":
            yield f"{name}.weight", values.view(np.int8)
            yield f"{name}.scale", scales[0].view(_E8M0)
        case "nvfp4":
            yield f"{name}.weight", values
            yield f"{name}.weight_scale", scales[0].view(_E4M3)
            yield f"{name}.weight_scale_2", np.asarray(scales[1][0])


def _fill_shards(tensors: Iterable[NamedTensor | TableFile]) -> Iterator[dict[str, np.ndarray] | TableFile]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for tensor in tensors:
        if isinstance(tensor, TableFile):
            yield tensor
            continue
        name, values = tensor
        if shard and size + values.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = np.asarray(values, order="C")  # safetensors writes an array's memory as it lies
        size += values.nbytes
    yield shard


def _write_shard(file: Path, shard: dict[str, np.ndarray] | TableFile) -> int:
    """Writes one shard, and returns the size of its tensors."""
    try:
        if isinstance(shard, TableFile):
            size = table_bytes(shard.spec)
            shard.write(file)
        else:
            size = sum(values.nbytes for values in shard.values())
            save_file(shard, file, metadata={"format": "pt"})
            shard.clear()  # frees its memory before the next one fills
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    except (SafetensorError, OSError) as error:
        raise OSError(f"{file} cannot be written: {error}") from None
    return size
