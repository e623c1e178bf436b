"""The weights that an engine serves, and the ways to change them: a new model, a move of experts, or sleep."""

import dataclasses
import re
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Int

from dsv4jax.config import Config
from dsv4jax.engine.runner.host_copy import HostCopy
from dsv4jax.model.adapter_bank import Bank, bank_of, check_room, filled, with_bank
from dsv4jax.model.context import ModelContext
from dsv4jax.model.hook import Hook
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import put

# Sleep leaves these on the devices. They are small, and the next update builds on them.
_ALWAYS_RESIDENT = re.compile(r"\b(lora_a|lora_b|lora_alpha|hook|logical_to_physical|tid2eid)\b")


class StagedWeights(NamedTuple):
    """A model that fits the engine, and its leaves on the engine's devices."""

    model: Model | None  # the caller's, if there is one
    leaves: list[jax.Array]


class ServedWeights:
    """Holds a model as a flat list, since flattening it for every launch would cost more host time than the launch.

    It is not thread-safe: the executor's lock orders `swap` and `move_experts` with the launches.
    """

    def __init__(self, model: Model, bank: Bank | None = None):
        self._callers_model: Model | None = model
        model = with_bank(model, bank)
        self.leaves, self._structure = jax.tree.flatten(model)
        self._setup = model.setup
        self._shardings = [leaf.sharding for leaf in self.leaves]
        self.signature = _signature(model)
        self._can_leave = [index for index, path in enumerate(self.signature) if not _ALWAYS_RESIDENT.search(path)]
        self._on_host: dict[int, HostCopy] = {}  # by index in `leaves`, which then has only the shape

    @property
    def model(self) -> Model:
        """A model that shares the arrays which are being served."""
        return jax.tree.unflatten(self._structure, self.leaves)

    def check_fits(self, model: Model, place: int | None = None) -> None:
        """Raises an error that names the first difference, unless `stage` can take these arguments."""
        if not isinstance(model, Model):
            raise TypeError(f"update_weights takes a Model, not {type(model).__name__}; nnx.merge makes one of a State")
        check_same_config(model.config, self._setup.config, name="the model")
        bank = bank_of(self.model)
        if bank is not None and place is not None:
            check_room(bank, model)
            return
        if bank and bank.routed and not np.array_equal(model.ffn.placement.experts, self.model.ffn.placement.experts):
            raise ValueError(
                "named adapters lie in the experts' slots, so load the model with placement=engine.placement"
            )
        model = with_bank(model, bank)
        if _code_of(model.hook) != _code_of(self.model.hook):
            raise ValueError(
                "the model has another hook than the engine was compiled for; only its variables may change"
            )
        if model.host_tables != self.model.host_tables:
            raise ValueError(
                "Engram tables in host memory cannot be replaced: derive the new model from the one that is being "
                "served, or load both with engram_tables='devices'"
            )
        if _folds_scales(self._setup) and self._setup.backend.name != "xla" and not _folds_scales(model.setup):
            fault = "this model's MXFP4 scales span too many binades for that"
            if model.setup.activations != "fp8":
                fault = "only a model that is loaded with activations='fp8' is checked for that"
            raise ValueError(
                f"the engine was compiled for experts that the FP8 kernels can multiply exactly, but {fault}. "
                "An engine or a server whose activations are bf16 takes any weights"
            )
        signature = _signature(model)
        for path in sorted(self.signature.keys() | signature.keys()):
            old = self.signature.get(path, "absent")
            new = signature.get(path, "absent")
            if new != old:
                raise ValueError(f"{path} is {new} in the model, but {old} in the engine")

    def stage(self, model: Model, place: int | None = None) -> StagedWeights:
        """Brings the weights of a model that fits to the engine's devices. Those already there are not copied.

        Args:
            model: The new weights. The named adapters stay as they are.
            place: If given, only the model's adapters are taken, into this place of the bank.
        """
        bank = bank_of(self.model)
        callers_model: Model | None = model
        if bank is not None and place is not None:
            bank = filled(self.model, bank, place=place, tuned=model)
            model = self.model
            callers_model = self._callers_model
        model = with_bank(model, bank)
        leaves = [
            leaf if leaf is served else _reshard(leaf, sharding)
            for leaf, served, sharding in zip(jax.tree.leaves(model), self.leaves, self._shardings, strict=True)
        ]
        return StagedWeights(callers_model, jax.block_until_ready(leaves))

    def swap(self, staged: StagedWeights) -> None:
        """Serves the staged weights from the next launch on."""
        self.leaves = staged.leaves
        self._callers_model = staged.model
        self._on_host = {index: self._on_host[index] for index in self._absent() if index in self._on_host}

    @property
    def discarded(self) -> bool:
        """Whether some weight is neither on the devices nor in host memory."""
        return any(index not in self._on_host for index in self._absent())

    def copy_to_host(self) -> dict[int, HostCopy]:
        """Returns the copies for `release` to keep."""
        absent = self._absent()
        return self._on_host | {i: HostCopy.of(self.leaves[i]) for i in self._can_leave if i not in absent}

    def release(self, on_host: dict[int, HostCopy]) -> None:
        """Lets go of the arrays on the devices. They are freed unless the caller's model still holds them."""
        self._on_host = on_host
        self._callers_model = None
        for index in self._can_leave:
            leaf = self.leaves[index]
            self.leaves[index] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)

    def stage_from_host(self) -> StagedWeights:
        """Brings back to the devices what `release` has kept."""
        leaves = [self._on_host[i].to_devices() if i in self._on_host else leaf for i, leaf in enumerate(self.leaves)]
        return StagedWeights(self._callers_model, jax.block_until_ready(leaves))

    def move_experts(self, layer: int, experts: Int[np.ndarray, "devices expert_slots"]) -> list[jax.Array]:
        """Queues the rearrangement of one layer's experts, in place, and returns the arrays that it will write last."""
        model = self.model
        bank = bank_of(model)
        moved = model.ffn.move_experts(layer, experts, beside=bank.routed if bank else {})
        if bank is not None:
            model = with_bank(model, Bank(bank.factors | moved, bank.places))
        self.leaves = jax.tree.leaves(model)
        # On the same mesh, the arrays that the move has consumed were those of the caller's model.
        if self._callers_model is not None and self._callers_model.setup.mesh == self._setup.mesh:
            callers = self._callers_model.ffn
            callers.w13 = model.ffn.w13
            callers.w2 = model.ffn.w2
            callers.logical_to_physical = model.ffn.logical_to_physical
        return jax.tree.leaves(model.ffn.w2)

    def _absent(self) -> set[int]:
        return {index for index in self._can_leave if isinstance(self.leaves[index], jax.ShapeDtypeStruct)}


def _folds_scales(setup: ModelContext) -> bool:
    return setup.activations == "fp8" and setup.experts_fold


def check_same_config(new: Config, served: Config, *, name: str) -> None:
    """Raises an error that names the first difference, unless programs for `served` also fit `name`'s config."""
    for field in dataclasses.fields(served):
        wanted = getattr(served, field.name)
        found = getattr(new, field.name)
        if field.compare and found != wanted:
            raise ValueError(f"{name} has {field.name}={found}, but the engine was compiled for {wanted}")


def _code_of(hook: Hook | None) -> object:
    """Returns what of a hook is compiled into the programs."""
    return jax.tree.structure(hook), None if isinstance(hook, nnx.Module) else hook


def _signature(model: Model) -> dict[str, str]:
    """Returns the type and shape of each array by its path. Weight formats differ in those."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(model)
    }


def _reshard(leaf: jax.Array | np.ndarray, sharding: jax.NamedSharding) -> jax.Array:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    return put(leaf, sharding)
