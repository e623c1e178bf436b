"""What every module of a model is built from."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh

from dsv4jax.config import Config
from dsv4jax.parallel import DEFAULT_EXCHANGE
from dsv4jax.parallel.dispatch import DISPATCHERS, Dispatcher
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend
from pallas_kernels.gemm import fp8

type Weights = Mapping[str, Any]  # Arrays and `gemm.Weight`s, by their path in the model.


@dataclasses.dataclass(frozen=True)
class ModelContext:
    """Everything about a model but its weights. Each module keeps it as `setup`.

    Attributes:
        config: The model's shape.
        mesh: The devices that hold the weights.
        topology: The sizes of the parallel groups, and their collectives.
        dtype: The type of the activations.
        quantize_cache: Whether the KV cache is rounded to FP8, and the indexer to FP4.
        backend: The kernels that run the ops.
        dispatcher: What carries tokens to their experts and back.
        activations: Whether the inputs of quantised matrices are rounded to FP8.
        experts_fold: False if the FP8 kernels cannot multiply the MXFP4 experts exactly. It is checked only for FP8.
    """

    config: Config
    mesh: Mesh
    topology: Topology
    dtype: np.dtype
    quantize_cache: bool
    backend: Backend
    dispatcher: Dispatcher = DISPATCHERS[DEFAULT_EXCHANGE]
    activations: Literal["bf16", "fp8"] = "bf16"
    experts_fold: bool = True

    @property
    def on_gpu(self) -> bool:
        """Whether the mesh's devices are GPUs."""
        return self.mesh.devices.flat[0].platform == "gpu"

    def is_fp8_step(self, tokens: int) -> bool:
        """Returns whether the kernels use the FP8 tensor cores in a step of this many tokens."""
        return self.activations == "fp8" and tokens >= fp8.MIN_TOKENS

    @property
    def swiglu_limit(self) -> float:
        """The bound to which SwiGLU clamps its inputs. A config gives 0 for none."""
        return float(self.config.swiglu_limit) or math.inf
