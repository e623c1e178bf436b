"""LoRA adapters beside frozen matrices. They stay separate when served, since FP4 or FP8 would round a merge away."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from dsv4jax.model.linear import ExpertMatrices, Fixed, Linear, Matrices
from dsv4jax.model.model import Model
from dsv4jax.model.moe import MoE
from dsv4jax.parallel.mesh import partition_spec, put
from pallas_kernels import gemm
from pallas_kernels.experts import LowRank
from pallas_kernels.gemm.reference import swiglu
from pallas_kernels.pools import Layer


class Adapter(NamedTuple):
    """The update of one matrix in all its layers, which is `alpha / rank * b @ a`.

    The routed experts' matrices have a group for each expert, in the order of their ids.
    """

    a: Float32[Array | np.ndarray, "layers *groups rank inputs"]
    b: Float32[Array | np.ndarray, "layers *groups outputs rank"]
    alpha: Float32[Array, ""] | float


class AdaptedMatrices(Matrices):
    """Matrices that stand for `weight + lora_alpha / rank * lora_b @ lora_a`."""

    def __init__(self, base: Matrices, path: str, adapter: Adapter):
        super().__init__(base.setup, base.stack)
        self.weight = base.weight  # it may be a master weight
        mesh = base.setup.mesh
        self.lora_a = nnx.LoRAParam(_on_mesh(adapter.a, f"{path}.lora_a", mesh))
        self.lora_b = nnx.LoRAParam(_on_mesh(adapter.b, f"{path}.lora_b", mesh))
        # As an array, it can change with the weights and needs no new program.
        self.lora_alpha = Fixed(_on_mesh(adapter.alpha, f"{path}.lora_alpha", mesh))

    def factors(self, layer: Layer) -> tuple[Float32[Array, "*groups rank inputs"], Float32[Array, "*groups out rank"]]:
        """Returns one layer's two factors, with the scale in the first."""
        lora_a = self.lora_a[...][layer]
        return lora_a * (self.lora_alpha[...] / lora_a.shape[-2]), self.lora_b[...][layer]

    def merged(self, layer: Layer) -> Float[Array, "*groups outputs inputs"]:
        """Returns one layer's matrix with its adapter added, dense and in the model's dtype."""
        base = gemm.dequantize(jax.tree.map(lambda leaf: leaf[layer], self.stack))
        lora_a, lora_b = self.factors(layer)
        update = jnp.matmul(lora_b, lora_a, precision="highest")
        return (base + update).astype(self.setup.dtype)


class AdaptedExperts(AdaptedMatrices, ExpertMatrices):
    """One matrix of every routed expert, each with an adapter of its own. An adapter lies in its expert's slot."""

    def low_rank(self, layer: Layer) -> LowRank:
        return LowRank(*self.factors(layer))

    def fp8_block(self, tokens: int) -> None:
        """Returns None: an adapter reads the same rows as its expert, so they stay in bf16."""


class Adapted(AdaptedMatrices, Linear):
    """A `Linear` with an adapter."""

    def __call__(
        self,
        x: Float[Array, "tokens *groups inputs"],
        layer: Layer,
        *,
        swiglu_limit: float | None = None,
        dtype: DTypeLike | None = None,
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> Float[Array, "tokens *groups outputs"]:
        y = super().__call__(x, layer, dtype=dtype if swiglu_limit is None else jnp.float32, quantized=quantized)
        y += self.update(x, layer, y.dtype)
        if swiglu_limit is not None:
            gate, up = jnp.split(y, 2, axis=-1)
            y = swiglu(gate, up, swiglu_limit)
        return y.astype(dtype or x.dtype)

    def update(
        self, x: Float[Array, "tokens *groups inputs"], layer: Layer, dtype: DTypeLike
    ) -> Float[Array, "tokens *groups outputs"]:
        """Returns what the adapter adds to the product. Its factors are rounded to the type of `x`, as weights are."""
        lora_a, lora_b = (factor.astype(x.dtype) for factor in self.factors(layer))
        low = self._keep_active(jnp.einsum("t...k,...rk->t...r", x, lora_a, precision="highest"))
        return jnp.einsum("t...r,...nr->t...n", low, lora_b, precision="highest", preferred_element_type=dtype)

    def _keep_active(self, low: Float[Array, "tokens *groups rank"]) -> Float[Array, "tokens *groups rank"]:
        """Zeroes the ranks that a token does not use. With a single adapter, it uses all."""
        return low


def add_lora(
    model: Model,
    rank: int,
    targets: Sequence[str] = ("attn.wq_b", "attn.wo_b", "ffn.shared_w2"),
    seed: int = 0,
    *,
    alpha: float | None = None,
) -> Model:
    """Returns a model that shares the weights of `model`, and has an adapter of `nnx.LoRAParam`s on each target.

    The adapters start at zero, so the new model computes what the old one does.

    Args:
        model: The model to adapt. It is not changed.
        rank: The rank of each adapter.
        targets: The paths of the matrices to adapt. Each covers all its layers. Each routed expert gets its own.
        seed: Seeds the random `lora_a`.
        alpha: Each update is scaled by `alpha / rank`, as in PEFT. The default is the rank.

    Raises:
        ValueError: The rank or `alpha` is not positive, or a target is not a matrix that can be adapted.
    """
    if type(rank) is not int or rank < 1:
        raise ValueError(f"rank must be a positive integer, not {rank!r}")
    if alpha is not None and not (isinstance(alpha, int | float) and 0 < alpha < math.inf):
        raise ValueError(f"alpha must be a positive number, not {alpha!r}")
    modules = modules_of(model)
    _check_targets(targets, modules)
    for target in targets:
        owner = modules[target.rpartition(".")[0]]
        if isinstance(modules[target], ExpertMatrices) and _has_spare_slots(owner):
            raise ValueError(f"{target} cannot be trained with spare_experts, since an expert's replicas would diverge")
    adapters = adapters_of(model)
    for number, target in enumerate(sorted(set(targets))):
        *leading, outputs, inputs = modules[target].stack.shape
        key = jax.random.fold_in(jax.random.key(seed), number)
        lora_a = jax.random.normal(key, (*leading, rank, inputs)) / math.sqrt(inputs)
        adapters[target] = Adapter(lora_a, jnp.zeros((*leading, outputs, rank)), alpha=alpha or rank)
    return with_adapters(model, adapters)


def adaptable(model: Model) -> set[str]:
    """Returns the paths of the matrices that can have an adapter."""
    return {path for path, module in modules_of(model).items() if isinstance(module, Matrices)}


def adapters_of(model: Model) -> dict[str, Adapter]:
    """Returns a model's adapters, by the paths of their matrices."""
    modules = modules_of(model)
    adapters = {}
    for path, module in modules.items():
        if isinstance(module, AdaptedMatrices):
            adapters[path] = Adapter(*(part.get_value() for part in (module.lora_a, module.lora_b, module.lora_alpha)))
        if isinstance(module, AdaptedExperts):
            slot_of_expert = modules[path.rpartition(".")[0]].placement.routes()[..., 0]
            adapters[path] = _reordered(adapters[path], slot_of_expert)
    return adapters


def with_adapters(model: Model, adapters: Mapping[str, Adapter]) -> Model:
    """Returns a model that shares the weights of `model`, and has these adapters and no others."""
    adapted = jax.tree.map(lambda leaf: leaf, model)  # New modules around the same arrays.
    modules = modules_of(adapted)
    for path, module in modules.items():
        owner, _, name = path.rpartition(".")
        is_routed = isinstance(module, ExpertMatrices)
        if path in adapters and is_routed:
            experts = modules[owner].placement.experts
            by_slot = _reordered(adapters[path], experts.reshape(len(experts), -1))
            setattr(modules[owner], name, AdaptedExperts(module, path, by_slot))
        elif path in adapters:
            setattr(modules[owner], name, Adapted(module, path, adapters[path]))
        elif isinstance(module, AdaptedMatrices):
            plain = (ExpertMatrices if is_routed else Linear)(module.setup, module.stack)
            plain.weight = module.weight
            setattr(modules[owner], name, plain)
    return adapted


def _reordered(adapter: Adapter, order: Int[np.ndarray, "layers groups"]) -> Adapter:
    """Returns the adapter whose group g of each layer is the given one's `order[layer, g]`."""
    if (order == np.arange(order.shape[1])).all() and order.shape[1] >= adapter.a.shape[1]:
        return adapter
    layers = np.arange(len(order))[:, None]
    return adapter._replace(a=adapter.a[layers, order], b=adapter.b[layers, order])


def _has_spare_slots(moe: MoE) -> bool:
    return moe.setup.topology.expert_slots * moe.setup.topology.devices > moe.setup.config.n_routed_experts


def modules_of(model: Model) -> dict[str, Any]:
    """Returns a model's modules by their paths."""
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}


def _on_mesh(values: Array | np.ndarray | float, path: str, mesh: Mesh) -> Array:
    array = values if isinstance(values, jax.Array) else np.asarray(values, np.float32)
    sharding = NamedSharding(mesh, partition_spec(path, array.ndim))
    return jax.device_put(array, sharding) if isinstance(array, jax.Array) else put(array, sharding)


def _check_targets(targets: Sequence[str], modules: dict[str, nnx.Module]) -> None:
    allowed = sorted(path for path, module in modules.items() if type(module) in (Linear, ExpertMatrices))
    if isinstance(targets, str) or not targets or not all(target in allowed for target in targets):
        raise ValueError(f"targets must be a list from {', '.join(allowed)}, not {targets!r}")
