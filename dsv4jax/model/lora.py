"""Low-rank adapters beside frozen matrices. They stay separate when served: FP4 or FP8 would round a merge away."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsv4jax.model.model import Model
from dsv4jax.model.parts import Linear
from dsv4jax.parallel.mesh import partition_spec
from pallas_kernels import gemm
from pallas_kernels.gemm.reference import swiglu
from pallas_kernels.pools import Layer

_ROUTED = ("ffn.w13", "ffn.w2")  # their kernel takes the packed stack itself


class Adapted(Linear):
    """Multiplies by `weight + lora_b @ lora_a`."""

    def __init__(self, base: Linear, path: str, rank: int, key: Array):
        super().__init__(base.setup, base.stack)
        *leading, outputs, inputs = base.stack.shape
        a, b = (NamedSharding(base.setup.mesh, partition_spec(f"{path}.{name}")) for name in ("lora_a", "lora_b"))
        down = jax.random.normal(key, (*leading, rank, inputs)) / math.sqrt(inputs)
        self.lora_a = nnx.LoRAParam(jax.device_put(down, a))
        self.lora_b = nnx.LoRAParam(jnp.zeros((*leading, outputs, rank), device=b))

    def __call__(
        self,
        x: Float[Array, "tokens *groups inputs"],
        layer: Layer,
        *,
        swiglu_limit: float | None = None,
        dtype: DTypeLike | None = None,
    ) -> Float[Array, "tokens *groups outputs"]:
        factors = self.lora_a[...][layer], self.lora_b[...][layer]
        y = super().__call__(x, layer, dtype=jnp.float32)
        y += jnp.einsum("t...k,...rk,...nr->t...n", x, *factors, precision="highest", optimize=[(0, 1), (0, 1)])
        if swiglu_limit is not None:
            gate, up = jnp.split(y, 2, axis=-1)
            y = swiglu(gate, up, swiglu_limit)
        return y.astype(dtype or x.dtype)

    def merged(self, layer: Layer) -> Float[Array, "*groups outputs inputs"]:
        base = gemm.dequantize(jax.tree.map(lambda leaf: leaf[layer], self.stack))
        update = jnp.matmul(self.lora_b[...][layer], self.lora_a[...][layer], precision="highest")
        return (base + update).astype(self.setup.dtype)


def add_lora(
    model: Model, rank: int, targets: Sequence[str] = ("attn.wq_b", "attn.wo_b", "ffn.shared_w2"), seed: int = 0
) -> Model:
    """A model that shares the weights of `model`, and has an adapter of `nnx.LoRAParam`s on each of `targets`.

    A target is a matrix's path, and covers all its layers. The adapters start at zero.
    """
    if type(rank) is not int or rank < 1:
        raise ValueError(f"rank must be a positive integer, not {rank!r}")
    adapted = jax.tree.map(lambda leaf: leaf, model)
    owners = {
        ".".join(map(str, (*path, name))): (module, name)
        for path, module in nnx.iter_modules(adapted)
        for name, child in vars(module).items()
        if type(child) is Linear
    }
    allowed = sorted(owners.keys() - set(_ROUTED))
    if isinstance(targets, str) or not targets or not set(targets) <= set(allowed):
        raise ValueError(f"targets must be a list from {', '.join(allowed)}, not {targets!r}")
    for index, target in enumerate(sorted(set(targets))):
        module, name = owners[target]
        setattr(
            module, name, Adapted(getattr(module, name), target, rank, jax.random.fold_in(jax.random.key(seed), index))
        )
    return adapted
