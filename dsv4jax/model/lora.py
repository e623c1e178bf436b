"""LoRA adapters beside frozen matrices. They stay separate when served, since FP4 or FP8 would round a merge away."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsv4jax.model.linear import ExpertMatrices, Linear
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import partition_spec
from pallas_kernels import gemm
from pallas_kernels.gemm.reference import swiglu
from pallas_kernels.pools import Layer


class Adapted(Linear):
    """A `Linear` that multiplies by `weight + lora_b @ lora_a`."""

    def __init__(self, base: Linear, path: str, *, rank: int, key: Array):
        super().__init__(base.setup, base.stack)
        *leading, outputs, inputs = base.stack.shape
        a_sharding = NamedSharding(base.setup.mesh, partition_spec(f"{path}.lora_a"))
        b_sharding = NamedSharding(base.setup.mesh, partition_spec(f"{path}.lora_b"))
        lora_a = jax.random.normal(key, (*leading, rank, inputs)) / math.sqrt(inputs)
        self.lora_a = nnx.LoRAParam(jax.device_put(lora_a, a_sharding))
        self.lora_b = nnx.LoRAParam(jnp.zeros((*leading, outputs, rank), device=b_sharding))

    def __call__(
        self,
        x: Float[Array, "tokens *groups inputs"],
        layer: Layer,
        *,
        swiglu_limit: float | None = None,
        dtype: DTypeLike | None = None,
    ) -> Float[Array, "tokens *groups outputs"]:
        lora_a = self.lora_a[...][layer]
        lora_b = self.lora_b[...][layer]
        y = super().__call__(x, layer, dtype=jnp.float32)
        # The contraction order takes x down to the rank first, so that the full update is never formed.
        y += jnp.einsum("t...k,...rk,...nr->t...n", x, lora_a, lora_b, precision="highest", optimize=[(0, 1), (0, 1)])
        if swiglu_limit is not None:
            gate, up = jnp.split(y, 2, axis=-1)
            y = swiglu(gate, up, swiglu_limit)
        return y.astype(dtype or x.dtype)

    def merged(self, layer: Layer) -> Float[Array, "*groups outputs inputs"]:
        """Returns one layer's matrix with its adapter added, dense and in the model's dtype."""
        base = gemm.dequantize(jax.tree.map(lambda leaf: leaf[layer], self.stack))
        update = jnp.matmul(self.lora_b[...][layer], self.lora_a[...][layer], precision="highest")
        return (base + update).astype(self.setup.dtype)


def add_lora(
    model: Model, rank: int, targets: Sequence[str] = ("attn.wq_b", "attn.wo_b", "ffn.shared_w2"), seed: int = 0
) -> Model:
    """Returns a model that shares the weights of `model`, and has an adapter of `nnx.LoRAParam`s on each target.

    The adapters start at zero, so the new model computes what the old one does.

    Args:
        model: The model to adapt. It is not changed.
        rank: The rank of each adapter.
        targets: The paths of the matrices to adapt. Each covers all its layers. Routed experts cannot be adapted.
        seed: Seeds the random `lora_a`.

    Raises:
        ValueError: The rank is not a positive integer, or a target is not a matrix that can be adapted.
    """
    if type(rank) is not int or rank < 1:
        raise ValueError(f"rank must be a positive integer, not {rank!r}")
    adapted = jax.tree.map(lambda leaf: leaf, model)  # New modules around the same arrays.
    modules = {".".join(map(str, path)): module for path, module in nnx.iter_modules(adapted)}
    _check_targets(targets, modules)
    for number, target in enumerate(sorted(set(targets))):
        owner_path, _, name = target.rpartition(".")
        owner = modules[owner_path]
        key = jax.random.fold_in(jax.random.key(seed), number)
        setattr(owner, name, Adapted(getattr(owner, name), target, rank=rank, key=key))
    return adapted


def _check_targets(targets: Sequence[str], modules: dict[str, nnx.Module]) -> None:
    allowed = sorted(path for path, module in modules.items() if type(module) is Linear)
    if not isinstance(targets, str) and targets and all(target in allowed for target in targets):
        return
    message = f"targets must be a list from {', '.join(allowed)}, not {targets!r}"
    routed = [
        path for path, module in modules.items() if isinstance(module, ExpertMatrices) and path in (targets or ())
    ]
    if routed:
        message = f"the routed experts ({', '.join(routed)}) take no adapters; {message}"
    raise ValueError(message)
