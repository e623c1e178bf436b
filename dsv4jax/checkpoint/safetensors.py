"""Reads the headers of a folder of safetensors shards, and the bytes behind them.

The safetensors package cannot hand FP8 or E8M0 tensors to NumPy, nor read into a given buffer, so shards are read here.
"""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from etils import epath

INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# The one-byte types are read as their raw bytes.
_DTYPES = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.uint8),
    "U8": np.dtype(np.uint8),
    "F8_E4M3": np.dtype(np.uint8),
    "F8_E8M0": np.dtype(np.uint8),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where one tensor lies in a shard. `name` and `dtype` are as the header spells them."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int

    @property
    def nbytes(self) -> int:
        """Gives the tensor's size in the file."""
        return math.prod(self.shape) * self._element.itemsize

    @property
    def _element(self) -> np.dtype:
        if self.dtype not in _DTYPES:
            raise ValueError(f"{self.name} in {self.file.name} has the dtype {self.dtype}, which no V4 format uses")
        return _DTYPES[self.dtype]

    def rows(self, first: int, count: int) -> Self:
        """Returns a range of the tensor's first axis, as a tensor of its own."""
        offset = self.offset + first * (self.nbytes // self.shape[0])
        return dataclasses.replace(self, shape=(count, *self.shape[1:]), offset=offset)

    def read(self) -> np.ndarray:
        """Returns the tensor in its stored type. A one-byte type comes back as its raw bytes."""
        values = np.empty(self.shape, self._element)
        self.read_into(values)
        return values

    def read_into(self, out: np.ndarray) -> None:
        """Fills a contiguous array of the tensor's shape. If the types agree, nothing is copied twice."""
        assert out.shape == self.shape and out.flags.c_contiguous
        if out.dtype != self._element:
            out[...] = self.read()
            return
        buffer = out.reshape(-1).view(np.uint8).data
        done = 0
        descriptor = os.open(self.file, os.O_RDONLY)
        try:
            while done < len(buffer):
                count = os.preadv(descriptor, [buffer[done:]], self.offset + done)  # other threads run meanwhile
                if count == 0:
                    raise ValueError(f"{self.file} is truncated: it ends inside {self.name}")
                done += count
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.file)) from None
        finally:
            os.close(descriptor)


def refuse_lfs_pointer(file: Path | epath.Path) -> None:
    """Raises if a clone has left a Git LFS pointer in the file's stead."""
    with file.open("rb") as stream:
        start: Any = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError(f"{file} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_json(file: Path | epath.Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    refuse_lfs_pointer(file)
    return _parse_object(file.read_bytes(), str(file))


def read_headers(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Returns every tensor of the shards that the index names or, without an index, of all the folder's shards."""
    tensors: dict[str, Tensor] = {}
    for file in _shards(Path(folder)):
        for tensor in _read_header(file):
            if tensor.name in tensors:
                raise ValueError(f"{tensor.name} is in both {tensors[tensor.name].file.name} and {file.name}")
            tensors[tensor.name] = tensor
    return tensors


def _shards(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        weight_map = read_json(folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise ValueError(f"{folder / INDEX} has no weight_map from tensors to files")
        files = [folder / name for name in sorted(set(weight_map.values()))]
    else:
        files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no .safetensors file")
    missing = [file.name for file in files if not file.exists()]
    if missing:
        raise FileNotFoundError(f"{folder} lacks {len(missing)} of its {len(files)} shards: {', '.join(missing[:5])}")
    return files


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
        data_start = 8 + length
        if size < data_start:
            raise ValueError(f"{file} is truncated: its {size} bytes end inside the header")
        header = _parse_object(stream.read(length), f"the header of {file}")
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        try:
            start, end = entry["data_offsets"]
            tensor = Tensor(
                name, dtype=entry["dtype"], shape=tuple(entry["shape"]), file=file, offset=data_start + start
            )
            # Another type is refused only if the model needs the tensor, when its format can be named too.
            consistent = 0 <= start <= end and (tensor.dtype not in _DTYPES or tensor.nbytes == end - start)
        except (KeyError, TypeError, ValueError):
            consistent = False
        if not consistent:
            raise ValueError(f"the header of {file} has a malformed entry for {name}: {entry}")
        if data_start + end > size:
            raise ValueError(f"{file} is truncated: it has {size} bytes, and {name} ends at {data_start + end}")
        tensors.append(tensor)
    return tensors
