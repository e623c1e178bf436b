"""The Orbax format: a manifest, and one Orbax checkpoint for each layer, so that a save never holds more than a layer.

A layer's checkpoint maps each weight's path to its arrays: one, or for a packed matrix the arguments of `gemm.pack`.
Orbax writes them. They are read with TensorStore, Orbax's storage layer, which can fill a given buffer from any thread.
An Engram table is too large to hand to Orbax, so TensorStore also writes that, in pieces, to a folder of its own.
"""

import collections
import functools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from jax.sharding import Mesh

from dsv4jax.checkpoint.folder import MANIFEST, ORBAX_FOLDER, Folder, write_json
from dsv4jax.checkpoint.layout import WeightSpec, weight_specs
from dsv4jax.checkpoint.safetensors import read_json
from dsv4jax.checkpoint.source import FileWeights, Source, layer_sharding
from dsv4jax.checkpoint.tables import read_pieces
from dsv4jax.config import Config
from dsv4jax.model.engram_tables import Rows
from pallas_kernels import gemm

logger = logging.getLogger(__name__)

VERSION = 1  # changes when stored arrays change their meaning; adding a weight does not
_ARRAYS = {
    "dense": ("values",),
    "fp8": ("values", "scales"),
    "fp8_32": ("values", "scales"),
    "table": ("values", "scales"),
    "mxfp4": ("values", "scales"),
    "nvfp4": ("values", "scales", "global_scale"),
}
# A storage chunk is compressed, and so is read whole. Each expert has its own, and other arrays are cut to this size.
_STORAGE_CHUNK_BYTES = 4 * 2**20
_TABLE_CHUNK_ROWS = 2**14


def write(
    folder: Folder, specs: Sequence[WeightSpec], source: Source, *, mesh: Mesh, advance: Callable[[int], None]
) -> None:
    """Writes the weights and the manifest. `advance` is told how many more layers of weights are done."""
    import orbax.checkpoint as ocp  # takes seconds to import

    formats: dict[str, str] = {spec.path: source.format(spec) if spec.kind == "matrix" else "dense" for spec in specs}
    members_by_name = collections.defaultdict(list)
    for spec in specs:
        if spec.kind == "table":
            formats[spec.path] = "table"
            _write_table(folder / ORBAX_FOLDER / spec.path, spec, source)
            advance(1)
            continue
        for layer in spec.layers:
            members_by_name[_checkpoint_name(spec, layer)].append((spec, layer))

    def write_checkpoint(path: Folder, members: Sequence[tuple[WeightSpec, int]]) -> None:
        tree = {}
        chunking = {}
        for spec, layer in members:
            names = _ARRAYS[formats[spec.path]]
            arrays: Sequence[Any]
            if spec.kind == "matrix":
                arrays = source.matrix(spec, layer, layer_sharding(spec, mesh))
            else:
                arrays = [np.asarray(source.array(spec, layer))]
            tree[spec.path] = dict(zip(names, arrays, strict=True))
            by_expert = ocp.SaveArgs(shard_axes=(0,))
            by_size = ocp.SaveArgs(chunk_byte_size=_STORAGE_CHUNK_BYTES)
            chunking[spec.path] = dict.fromkeys(names, by_expert if spec.experts else by_size)
        try:
            checkpointer.save(path, args=ocp.args.PyTreeSave(tree, save_args=chunking))
        except Exception as error:  # Orbax and TensorStore raise nothing narrower
            raise OSError(f"{path} cannot be written: {_brief(error)}") from error

    with ocp.PyTreeCheckpointer(use_ocdbt=True, use_zarr3=False) as checkpointer:
        for name, members in members_by_name.items():
            write_checkpoint(folder / ORBAX_FOLDER / name, members)
            advance(len(members))
    weights = {
        spec.path: {"format": formats[spec.path], "shape": _shape(spec), "layers": list(spec.layers)} for spec in specs
    }
    write_json(folder / MANIFEST, {"version": VERSION, "weights": weights})


class OrbaxWeights(FileWeights):
    """A `Streamable` over an Orbax checkpoint. The manifest is checked before any weight is read."""

    def __init__(self, folder: Folder, config: Config, dtype: np.dtype):
        super().__init__(dtype, config.n_routed_experts)
        self._folder = (folder.resolve() if isinstance(folder, Path) else folder) / ORBAX_FOLDER
        self._weights = _read_manifest(folder)
        self._context = ts.Context()
        self._open = functools.cache(self._open_array)
        specs = list(weight_specs(config))
        for spec in specs:
            self._check_manifest(spec)
        names = {_checkpoint_name(spec, layer) for spec in specs for layer in spec.layers}
        missing = sorted(name for name in names if not (self._folder / name).is_dir())
        if missing:
            raise FileNotFoundError(f"{self._folder} lacks {', '.join(missing[:5])}")
        unread = sorted(self._weights.keys() - {spec.path for spec in specs})
        if unread:
            logger.warning("This model does not have these weights, which stay unread: %s", ", ".join(unread))

    def format(self, spec: WeightSpec) -> gemm.Format:
        return self._weights[spec.path]["format"]

    def array(self, spec: WeightSpec, layer: int) -> np.ndarray:
        (store,) = self._stores(spec, layer)
        values = np.empty(spec.layer_shape, store.dtype.numpy_dtype)
        self.read_into(spec, layer, None, [values])
        if spec.kind == "ids":
            self._check_routing_table(f"{spec.path} of layer {layer}", values)
        return values

    def read_rows(self, spec: WeightSpec, first: int, out: Rows[np.ndarray]) -> None:
        self.read_into(spec, spec.layers[0], range(first, first + len(out.values)), out)

    def streams(self, spec: WeightSpec) -> bool:
        """Older checkpoints keep all of a device's experts, or a whole table, in one storage chunk."""
        store = self._stores(spec, spec.layers[0])[0]
        chunk: Any = store.chunk_layout.read_chunk.shape  # an open array has every length set
        if spec.experts:
            return chunk[0] == 1
        return not spec.over_vocabulary or math.prod(chunk) * store.dtype.numpy_dtype.itemsize <= _STORAGE_CHUNK_BYTES

    def read_into(self, spec: WeightSpec, layer: int, indices: Sequence[int] | None, out: Sequence[np.ndarray]) -> None:
        selection: Any = ...
        if indices is not None:
            selection = slice(indices.start, indices.stop) if isinstance(indices, range) else list(indices)
        for store, array in zip(self._stores(spec, layer), out, strict=True):
            try:
                selected = ts.cast(store[selection].translate_to[0], array.dtype)
                ts.array(array, copy=False, write=True).write(selected).result()
            except (ValueError, IndexError) as error:
                raise self._unreadable(spec.path, _checkpoint_name(spec, layer), error) from error
            self._count(array.size * store.dtype.numpy_dtype.itemsize)

    def _check_manifest(self, spec: WeightSpec) -> None:
        stored = self._weights.get(spec.path, {})
        for layer in spec.layers:
            if layer not in stored.get("layers", ()):
                raise ValueError(f"the checkpoint lacks {spec.path} for layer {layer}")
        if spec.layers and stored["shape"] != _shape(spec):
            raise ValueError(f"{spec.path} has shape {stored['shape']}, but the config implies {_shape(spec)}")

    def _stores(self, spec: WeightSpec, layer: int) -> list[ts.TensorStore]:
        return [self._open(_checkpoint_name(spec, layer), spec.path, name) for name in _ARRAYS[self.format(spec)]]

    def _open_array(self, checkpoint: str, path: str, array: str) -> ts.TensorStore:
        spec = _array_spec(self._folder / checkpoint, path, array) | {
            "fill_missing_data_reads": False,  # or lost data would be read as zeros
            "recheck_cached_data": False,
        }
        try:
            return ts.open(spec, read=True, open=True, context=self._context).result()
        except ValueError as error:
            raise self._unreadable(path, checkpoint, error) from error

    def _unreadable(self, path: str, checkpoint: str, error: Exception) -> ValueError:
        return ValueError(f"{path} cannot be read from {self._folder / checkpoint}: {_brief(error)}")


def _array_spec(folder: Folder, path: str, array: str) -> dict[str, Any]:
    """Tells TensorStore where Orbax keeps one array of a weight."""
    base = {"driver": "file", "path": f"{folder}/"} if isinstance(folder, Path) else f"{folder}/"
    return {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": f"{path}.{array}/"}}


def _write_table(folder: Folder, spec: WeightSpec, source: Source) -> None:
    rows = spec.layer_shape[0]

    @functools.cache
    def create(name: str, width: int) -> ts.TensorStore:
        metadata = {"shape": [rows, width], "chunks": [min(rows, _TABLE_CHUNK_ROWS), width], "compressor": None}
        options = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        return ts.open(_array_spec(folder, spec.path, name) | options, create=True, dtype=ts.uint8).result()

    for first, piece in read_pieces(spec, source):
        try:
            for name, array in zip(_ARRAYS["table"], piece, strict=True):
                create(name, array.shape[1])[first : first + len(array)].write(array).result()
        except ValueError as error:
            raise OSError(f"{folder} cannot be written: {_brief(error)}") from error


def _read_manifest(folder: Folder) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("version")
    if version != VERSION:
        raise ValueError(f"{folder} has checkpoint version {version!r}, and this dsv4jax reads version {VERSION}")
    if not isinstance(manifest.get("weights"), dict):
        raise ValueError(f"{folder / MANIFEST} lists no weights")
    return manifest["weights"]


def _checkpoint_name(spec: WeightSpec, layer: int) -> str:
    """Names the Orbax checkpoint that holds this layer of a weight: `layers.3`, say, or `top` if it is in no layer."""
    if spec.kind == "table":
        return spec.path
    prefix, numbered, _ = next(iter(spec.parts)).partition("{l}")
    return f"{prefix}{layer}" if numbered else "top"


def _shape(spec: WeightSpec) -> list[int]:
    return [spec.experts, *spec.layer_shape] if spec.experts else list(spec.layer_shape)


def _brief(error: Exception) -> str:
    """Drops the kilobytes of specs and source locations that TensorStore appends to its messages."""
    return str(error).partition(" [source locations=")[0].partition(" [tensorstore_spec")[0]
