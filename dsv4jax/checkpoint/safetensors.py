"""The headers of a folder of safetensors shards, and the bytes behind them.

The safetensors package cannot hand FP8 or E8M0 tensors to NumPy, so shards are read directly.
"""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "I64": np.int64,
    "I32": np.int32, "I8": np.uint8, "U8": np.uint8, "F8_E4M3": np.uint8, "F8_E8M0": np.uint8,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str  # as stored
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int

    @property
    def nbytes(self) -> int:
        if self.dtype not in _DTYPES:
            raise ValueError(f"{self.name} in {self.file.name} has the dtype {self.dtype}, which no V4 format uses")
        return math.prod(self.shape) * np.dtype(_DTYPES[self.dtype]).itemsize

    def read(self) -> np.ndarray:
        """One-byte types come back as their raw bytes."""
        return (
            np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset)
            .view(_DTYPES[self.dtype])
            .reshape(self.shape)
        )


def refuse_lfs_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{file} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_json(file: Path) -> dict[str, Any]:
    refuse_lfs_pointer(file)
    return _parse_object(file.read_bytes(), str(file))


def read_headers(folder: Path) -> dict[str, Tensor]:
    """Every tensor of the shards that the index names or, without an index, of all the folder's."""
    if (folder / INDEX).exists():
        if not isinstance(weight_map := read_json(folder / INDEX).get("weight_map"), dict):
            raise ValueError(f"{folder / INDEX} has no weight_map")
        files = [folder / name for name in sorted(set(weight_map.values()))]
    else:
        files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no .safetensors file")
    if missing := [file.name for file in files if not file.exists()]:
        raise FileNotFoundError(f"{folder} lacks {len(missing)} of its {len(files)} shards: {', '.join(missing[:5])}")
    tensors: dict[str, Tensor] = {}
    for file in files:
        for tensor in _read_header(file):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(f"{tensor.name} is in both {first.file.name} and {file.name}")
    return tensors


def _parse_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def _read_header(file: Path) -> list[Tensor]:
    refuse_lfs_pointer(file)
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"{file} is not a safetensors file")
        if size < 8 + length:
            raise ValueError(f"{file} is truncated: its {size} bytes end inside the header")
        header = _parse_object(stream.read(length), f"the header of {file}")
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        try:
            start, end = entry["data_offsets"]
            tensor = Tensor(name, entry["dtype"], tuple(entry["shape"]), file, 8 + length + start)
            consistent = start >= 0 and tensor.nbytes == end - start
        except (KeyError, TypeError):
            consistent = False
        if not consistent:
            raise ValueError(f"the header of {file} has a malformed entry for {name}: {entry}")
        if tensor.offset + tensor.nbytes > size:
            raise ValueError(f"{file} is truncated: it has {size} bytes, and {name} ends at {8 + length + end}")
        tensors.append(tensor)
    return tensors
