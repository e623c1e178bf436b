"""What the model's modules share. A module holds the weights of all its layers, stacked, and takes a layer index."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from dsv4jax.config import Config
from dsv4jax.parallel.topology import Topology
from pallas_kernels import gemm
from pallas_kernels.backend import Backend
from pallas_kernels.pools import Layer

type Weights = Mapping[str, Any]  # arrays and `gemm.Weight`s, by their path in the model


@dataclasses.dataclass(frozen=True)
class ModelContext:
    """Everything about a model but its weights."""

    config: Config
    mesh: Mesh
    topology: Topology
    dtype: np.dtype
    quantize_cache: bool
    backend: Backend

    @property
    def on_gpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "gpu"

    @property
    def swiglu_limit(self) -> float:
        return float(self.config.swiglu_limit) or math.inf


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """What a step should keep beside its result, and the choices that it should take as given."""

    keep_streams: bool = False
    keep_rows: bool = False
    keep_features: bool = False  # what the drafter reads
    for_gradients: bool = False
    experts: Int32[Array, "layers tokens k"] | None = None
    rows: Int32[Array, "sparse_layers tokens entries"] | None = None  # of the pool, in place of the indexer's


class Fixed(nnx.Variable):
    """A weight that no gradient step can change: packed codes, or a table of ids."""


class Linear(nnx.Module):
    def __init__(self, setup: ModelContext, weight: gemm.Weight):
        self.setup = setup
        self.weight = nnx.Param(weight) if weight.format == "dense" else Fixed(weight)

    @property
    def stack(self) -> gemm.Weight:
        return self.weight.get_value()

    def __call__(
        self,
        x: Float[Array, "tokens *groups inputs"],
        layer: Layer,
        *,
        swiglu_limit: float | None = None,
        dtype: DTypeLike | None = None,
    ) -> Float[Array, "tokens *groups outputs"]:
        return gemm.matmul(x, self.stack, layer, swiglu_limit=swiglu_limit, out_dtype=dtype, backend=self.setup.backend)
