"""Weights as a placement arranges them."""

import dataclasses

import jax
import numpy as np
from jax.sharding import NamedSharding

from dsv4jax.checkpoint.assemble import Source
from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.config import DRAFTER
from dsv4jax.parallel import relocate
from dsv4jax.parallel.placement import Placement
from pallas_kernels.gemm import Format


@dataclasses.dataclass(frozen=True)
class Placed:
    """A `Source`. A drafter's experts stay in order."""

    source: Source
    placement: Placement

    def format(self, stack: WeightSpec) -> Format:
        return self.source.format(stack)

    def array(self, stack: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        return self.source.array(stack, layer)

    def matrix(self, stack: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        arrays = self.source.matrix(stack, layer, sharding)
        if not stack.experts or stack.path.startswith(DRAFTER):
            return arrays
        return tuple(relocate.take(array, self.placement.experts[layer].ravel(), sharding.mesh) for array in arrays)
