"""The Orbax format: a manifest, and one Orbax checkpoint for each layer, so that neither direction holds more.

A layer's checkpoint maps each weight's path to its arrays: one, or for a packed matrix the arguments of `gemm.pack`.
"""

import collections
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding

from dsv4jax.checkpoint.assemble import Source, layer_sharding
from dsv4jax.checkpoint.folder import MANIFEST, ORBAX_FOLDER, write_json
from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.safetensors import read_json
from pallas_kernels import gemm

logger = logging.getLogger(__name__)

VERSION = 1  # changes when stored arrays change their meaning; adding a weight does not
_ARRAYS = {
    "dense": ("values",),
    "fp8": ("values", "scales"),
    "mxfp4": ("values", "scales"),
    "nvfp4": ("values", "scales", "global_scale"),
}


def _piece(stack: WeightSpec, layer: int) -> str:
    """The Orbax checkpoint that holds this layer of the weight: `layers.3`, say, or `top` if it is in no layer."""
    prefix, numbered, _ = next(iter(stack.parts)).partition("{l}")
    return f"{prefix}{layer}" if numbered else "top"


def _shape(stack: WeightSpec) -> list[int]:
    return [stack.experts, *stack.layer_shape] if stack.experts else list(stack.layer_shape)


def write(
    folder: Path, weight_specs: Sequence[WeightSpec], source: Source, mesh: Mesh, advance: Callable[[int], None]
) -> None:
    pieces, formats = collections.defaultdict(list), {}
    for stack in weight_specs:
        formats[stack.path] = source.format(stack) if stack.kind == "matrix" else "dense"
        for layer in stack.layers:
            pieces[_piece(stack, layer)].append((stack, layer))

    def arrays(stack: WeightSpec, layer: int) -> dict[str, Any]:
        if stack.kind != "matrix":
            return {"values": np.asarray(source.array(stack, layer))}
        matrix = source.matrix(stack, layer, layer_sharding(stack, mesh))
        return dict(zip(_ARRAYS[formats[stack.path]], matrix, strict=True))

    with ocp.PyTreeCheckpointer() as checkpointer:
        for piece, members in pieces.items():
            checkpointer.save(folder / ORBAX_FOLDER / piece, {s.path: arrays(s, layer) for s, layer in members})
            advance(len(members))
    weights = {s.path: {"format": formats[s.path], "shape": _shape(s), "layers": list(s.layers)} for s in weight_specs}
    write_json(folder / MANIFEST, {"version": VERSION, "weights": weights})


class OrbaxWeights:
    """A `Source` for `assemble`. Each device reads only its own experts."""

    def __init__(self, folder: Path, weight_specs: Sequence[WeightSpec], dtype: np.dtype):
        self._folder, self._dtype = folder.resolve() / ORBAX_FOLDER, dtype
        manifest = read_json(folder / MANIFEST)
        if (version := manifest.get("version")) != VERSION:
            raise ValueError(f"{folder} has checkpoint version {version!r}, and this dsv4jax reads version {VERSION}")
        if not isinstance(manifest.get("weights"), dict):
            raise ValueError(f"{folder / MANIFEST} lists no weights")
        self._weights = manifest["weights"]
        for stack in weight_specs:
            stored = self._weights.get(stack.path, {})
            if lacking := [layer for layer in stack.layers if layer not in stored.get("layers", ())]:
                raise ValueError(f"the checkpoint lacks {stack.path} for layer {lacking[0]}")
            if stack.layers and stored["shape"] != _shape(stack):
                raise ValueError(f"{stack.path} has shape {stored['shape']}, but the config implies {_shape(stack)}")
        pieces = {_piece(stack, layer) for stack in weight_specs for layer in stack.layers}
        if missing := sorted(piece for piece in pieces if not (self._folder / piece).is_dir()):
            raise FileNotFoundError(f"{self._folder} lacks {', '.join(missing[:5])}")
        if unread := sorted(self._weights.keys() - {stack.path for stack in weight_specs}):
            logger.warning("This model has no place for these weights, which stay unread: %s", ", ".join(unread))
        self._checkpointer = ocp.PyTreeCheckpointer()

    def format(self, stack: WeightSpec) -> gemm.Format:
        return self._weights[stack.path]["format"]

    def array(self, stack: WeightSpec, layer: int) -> np.ndarray:
        return self._restore(stack, layer, ocp.RestoreArgs(restore_type=np.ndarray))[0]

    def matrix(self, stack: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        dtype = self._dtype if self.format(stack) == "dense" else None
        return self._restore(stack, layer, ocp.ArrayRestoreArgs(sharding=sharding, dtype=dtype))

    def _restore(self, stack: WeightSpec, layer: int, how: ocp.RestoreArgs) -> tuple[Any, ...]:
        path, names = self._folder / _piece(stack, layer), _ARRAYS[self.format(stack)]
        item, hows = ({stack.path: dict.fromkeys(names, leaf)} for leaf in (0, how))
        try:
            tree = self._checkpointer.restore(path, ocp.args.PyTreeRestore(item, hows, partial_restore=True))
        except Exception as error:  # Orbax and TensorStore raise nothing narrower
            raise ValueError(f"{stack.path} cannot be read from {path}: {error}") from error
        return tuple(tree[stack.path][name] for name in names)
