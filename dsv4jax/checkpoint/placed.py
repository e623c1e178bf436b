"""Arranges a source's experts in the expert slots that a placement gives them."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.source import Source, Streamable
from dsv4jax.config import DRAFTER
from dsv4jax.model.engram_tables import Rows
from dsv4jax.parallel import relocate
from dsv4jax.parallel.placement import Placement
from pallas_kernels.gemm import Format


def expert_slots(spec: WeightSpec, placement: Placement | None) -> int:
    """Counts the expert slots that one layer of a weight has on all devices."""
    return placement.experts[0].size if placement is not None and _is_placed(spec) else spec.experts


@dataclasses.dataclass(frozen=True)
class Placed:
    """A `Streamable` whose experts are counted by slot. An empty slot repeats an expert, and is sent no token."""

    source: Source
    placement: Placement

    def format(self, spec: WeightSpec) -> Format:
        return self.source.format(spec)

    def array(self, spec: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        return self.source.array(spec, layer)

    def read_rows(self, spec: WeightSpec, first: int, out: Rows[np.ndarray]) -> None:
        self.source.read_rows(spec, first, out)

    def matrix(self, spec: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        arrays = self.source.matrix(spec, layer, sharding)
        if not _is_placed(spec):
            return arrays
        return tuple(relocate.take(array, self._experts_by_slot(layer), sharding.mesh) for array in arrays)

    def streams(self, spec: WeightSpec) -> bool:
        return isinstance(self.source, Streamable) and self.source.streams(spec)

    def read_into(self, spec: WeightSpec, layer: int, indices: Sequence[int] | None, out: Sequence[np.ndarray]) -> None:
        assert isinstance(self.source, Streamable)
        if indices is not None and _is_placed(spec):
            indices = self._experts_by_slot(layer)[list(indices)].tolist()
        self.source.read_into(spec, layer, indices, out)

    def _experts_by_slot(self, layer: int) -> np.ndarray:
        experts = self.placement.experts[layer]
        # An empty slot repeats one of its device's own experts, so that a host reads no other host's.
        filler = experts.max(axis=1, keepdims=True).clip(min=0)
        return np.where(experts < 0, filler, experts).ravel()


def _is_placed(spec: WeightSpec) -> bool:
    """A drafter's experts stay in order."""
    return spec.experts > 0 and not spec.path.startswith(DRAFTER)
