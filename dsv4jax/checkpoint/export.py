"""Writes weights under the release's names, in its safetensors formats."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from jax.sharding import Mesh

from dsv4jax.checkpoint.assemble import Source, layer_sharding
from dsv4jax.checkpoint.folder import write_file, write_json
from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.safetensors import INDEX
from pallas_kernels.gemm import BLOCK, Format

type Named = tuple[str, np.ndarray]

SHARD_BYTES = 2**32  # the host holds one shard
_BF16, _E4M3, _E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
_DTYPE_NAMES = {
    _BF16: "BF16", _E4M3: "F8_E4M3", _E8M0: "F8_E8M0", np.float32: "F32", np.int8: "I8", np.uint8: "U8",
    np.int64: "I64",
}  # fmt: skip


def config_fields(weight_specs: Sequence[WeightSpec], source: Source) -> dict[str, Any]:
    """What the release's config.json says about formats. `load` ignores it, but other programs go by it."""
    if all(source.format(stack) == "dense" for stack in weight_specs if stack.kind == "matrix"):
        return {}
    scheme = {
        "quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [BLOCK, BLOCK],
        "activation_scheme": "dynamic",
    }  # fmt: skip
    experts = _expert_format(weight_specs, source)
    if experts == "nvfp4":
        scheme |= {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION"}
    expert_dtype = {"dense": "bf16", "fp8": "fp8"}.get(experts, "fp4")
    return {"quantization_config": scheme, "expert_dtype": expert_dtype}


def release_tensors(
    weight_specs: Sequence[WeightSpec], source: Source, mesh: Mesh, advance: Callable[[int], None] = lambda _: None
) -> Iterator[Named]:
    """Reads the source as it is iterated."""
    float_scales = _expert_format(weight_specs, source) == "fp8"  # as in the Base releases
    for stack in weight_specs:
        for layer in stack.layers:
            if stack.kind == "matrix":
                yield from _matrices(stack, layer, source, mesh, float_scales)
            else:
                (name,), values = stack.parts, np.asarray(source.array(stack, layer))
                values = values.astype(np.int64 if stack.kind == "ids" else np.float32)
                yield name.format(l=layer), _narrow(values, _BF16) if name.endswith(".weight") else values
            advance(1)


def write_shards(folder: Path, tensors: Iterable[Named]) -> None:
    shards: list[list[str]] = []
    total = 0
    for shard in _fill_shards(tensors):
        _write_shard(folder / f"{len(shards)}.partial", shard)
        shards.append([name for name, _ in shard])
        total += sum(values.nbytes for _, values in shard)
        shard.clear()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):  # a shard's name holds the count, which is known only now
        file = (folder / f"{index}.partial").rename(folder / f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _expert_format(weight_specs: Sequence[WeightSpec], source: Source) -> Format:
    return source.format(next(stack for stack in weight_specs if stack.experts))


def _narrow(values: np.ndarray, dtype: type) -> np.ndarray:
    """In the release's `dtype` if that loses nothing."""
    narrowed: np.ndarray = values.astype(dtype)
    return narrowed if np.array_equal(narrowed.astype(values.dtype), values) else values


def _matrices(stack: WeightSpec, layer: int, source: Source, mesh: Mesh, float_scales: bool) -> Iterator[Named]:
    arrays = [np.asarray(array) for array in source.matrix(stack, layer, layer_sharding(stack, mesh))]
    for expert in range(stack.experts or 1):
        values, *scales = [array[expert] for array in arrays] if stack.experts else arrays
        first = 0
        for pattern, (count, _) in stack.parts.items():
            name, rows = pattern.format(l=layer, e=expert), slice(first, first + count)
            blocks, first = slice(first // BLOCK, rows.stop // BLOCK), rows.stop
            match source.format(stack):
                case "dense":
                    yield f"{name}.weight", _narrow(values[rows], _BF16)
                case "fp8":
                    yield f"{name}.weight", values[rows].view(_E4M3)
                    yield f"{name}.scale", scales[0][blocks] if float_scales else _narrow(scales[0][blocks], _E8M0)
                case "mxfp4":
                    yield f"{name}.weight", values[rows].view(np.int8)
                    yield f"{name}.scale", scales[0][rows].view(_E8M0)
                case "nvfp4":
                    yield f"{name}.weight", values[rows]
                    yield f"{name}.weight_scale", scales[0][rows].view(_E4M3)
                    yield f"{name}.weight_scale_2", np.asarray(scales[1][blocks.start])


def _fill_shards(tensors: Iterable[Named]) -> Iterator[list[Named]]:
    shard: list[Named] = []
    size = 0
    for name, values in tensors:
        if shard and size + values.nbytes > SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append((name, values))
        size += values.nbytes
    yield shard


def _write_shard(file: Path, tensors: list[Named]) -> None:
    tensors = sorted(tensors, key=lambda named: -named[1].itemsize)  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, values in tensors:
        offsets = [start, start := start + values.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[values.dtype.type], "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    write_file(file, itertools.chain([len(text).to_bytes(8, "little"), text], (v.tobytes() for _, v in tensors)))
