"""Writes a checkpoint of Flash's shape in the release's format, with seeded random weights. It needs no GPU.

python -m bench.seeded_checkpoint --output flash-seeded --config_overrides '{"num_hidden_layers": 4}'
"""

import dataclasses
import json
import math
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from absl import app, flags

from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.config import FLASH, Config

LOGIT_DEVIATION = 2.0  # as in the golden checkpoints

_SHARD_BYTES = 2**29
_FP4_RMS = 2.93  # of uniformly random codes
_FP8_RMS = 128
_FP8_CODES = (np.linspace(-1, 1, 256) * math.sqrt(3) * _FP8_RMS).astype(ml_dtypes.float8_e4m3fn)
# The mean and deviation by the end of a tensor's name. Any other tensor keeps the size of its input.
_SPREADS = {
    "norm.weight": (1.0, 0.1),
    "_scale": (0.8, 0.2),
    "_base": (0.0, 1.0),
    ".bias": (0.0, 0.01),
    ".ape": (0.0, 1.0),
    ".attn_sink": (2.0, 1.0),
    "embed.weight": (0.0, 1.0),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One weight of the release. A quantised one is stored as its codes and their scales."""

    name: str
    shape: tuple[int, ...]
    format: str  # `fp8`, `mxfp4`, `bfloat16`, `float32` or `ids`

    @property
    def nbytes(self) -> float:
        return math.prod(self.shape) * {"fp8": 1, "mxfp4": 17 / 32, "bfloat16": 2, "float32": 4, "ids": 8}[self.format]


def tensors(config: Config) -> Iterator[Tensor]:
    """Lists what the release of this config holds."""
    for spec in weight_specs(config):
        for layer in spec.layers:
            for expert in range(spec.experts or 1):
                for pattern, shape in spec.parts.items():
                    name = pattern.format(l=layer, e=expert)
                    if spec.kind == "matrix" and spec.released_as != "dense":
                        yield Tensor(name, shape, spec.released_as)
                    elif spec.kind == "matrix":
                        yield Tensor(f"{name}.weight", shape, "bfloat16")
                    elif spec.kind == "ids":
                        yield Tensor(name, shape, "ids")
                    else:
                        yield Tensor(name, shape, "bfloat16" if name.endswith(".weight") else "float32")


def _arrays(tensor: Tensor, experts: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    rows, columns = tensor.shape[0], tensor.shape[-1]

    def random_bytes(*shape: int) -> np.ndarray:
        count = math.prod(shape)
        return rng.bit_generator.random_raw(math.ceil(count / 8)).view(np.uint8)[:count].reshape(shape)

    def scales(rms: float, *shape: int) -> np.ndarray:
        """Neighbouring scales differ, so that one in the wrong position changes the result."""
        exponent = 127 + round(math.log2(columns**-0.5 / rms))
        return (exponent - (random_bytes(*shape) & 1)).view(ml_dtypes.float8_e8m0fnu)

    if tensor.format == "mxfp4":
        codes = random_bytes(rows, columns // 2).view(np.int8)
        return {f"{tensor.name}.weight": codes, f"{tensor.name}.scale": scales(_FP4_RMS, rows, columns // 32)}
    if tensor.format == "fp8":
        codes = _FP8_CODES[random_bytes(rows, columns)]
        return {f"{tensor.name}.weight": codes, f"{tensor.name}.scale": scales(_FP8_RMS, rows // 128, columns // 128)}
    if tensor.format == "ids":
        hops = rng.integers(1, experts // columns + 1, tensor.shape)  # no row wraps around, so its experts differ
        return {tensor.name: (rng.integers(experts, size=(rows, 1)) + hops.cumsum(1)) % experts}
    gain = LOGIT_DEVIATION if tensor.name == "head.weight" else 1
    spreads = (spread for ending, spread in _SPREADS.items() if tensor.name.endswith(ending))
    mean, deviation = next(spreads, (0, gain * columns**-0.5))
    levels = mean + deviation * math.sqrt(3) * np.linspace(-1, 1, 256)
    dtype = ml_dtypes.bfloat16 if tensor.format == "bfloat16" else np.float32
    return {tensor.name: levels.astype(dtype)[random_bytes(*tensor.shape)]}


def _write_shard(file: Path, shard: list[Tensor], experts: int) -> list[str]:
    arrays = {name: array for tensor in shard for name, array in _arrays(tensor, experts).items()}
    safetensors.numpy.save_file(arrays, file)
    return list(arrays)


def write(config: Config, folder: Path, tokenizer: Path | None = None) -> None:
    """Writes the checkpoint into `folder`, which must be new. Call it before JAX starts its threads, as it forks."""
    shards: list[list[Tensor]] = [[]]
    room: float = _SHARD_BYTES
    for tensor in tensors(config):
        if room <= 0:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(tensor)
        room -= tensor.nbytes
    folder.mkdir(parents=True)
    files = [folder / f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" for index in range(len(shards))]
    with ProcessPoolExecutor() as pool:
        names = pool.map(_write_shard, files, shards, [config.n_routed_experts] * len(shards))
        weight_map = {name: file.name for file, held in zip(files, names, strict=True) for name in held}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if tokenizer is not None:
        shutil.copy(tokenizer, folder / "tokenizer.json")
    (folder / "config.json").write_text(json.dumps(config.to_json(), indent=1))


if __name__ == "__main__":  # the flags are defined here, since other benchmarks import this module
    output = flags.DEFINE_string("output", None, "A folder that does not exist yet.", required=True)
    overrides = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
    app.run(lambda _: write(FLASH.override(json.loads(overrides.value)), Path(output.value)))
