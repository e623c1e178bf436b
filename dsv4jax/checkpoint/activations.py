"""Settles `load`'s `activations`: what the GPU can do, and what the weights allow."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.parallel import hosts
from pallas_kernels.gemm import Weight, fp8

logger = logging.getLogger(__name__)


def with_activations(setup: ModelContext, activations: Any) -> ModelContext:
    """Returns the context with this precision for the inputs of its quantised matrices."""
    if activations not in ("bf16", "fp8"):
        raise ValueError(f"activations must be bf16 or fp8, not {activations!r}")
    gpu = setup.backend.gpu
    if activations == "fp8" and gpu is not None:
        if not gpu.has_fp8:
            raise ValueError(f"fp8 activations need FP8 tensor cores, and the {gpu.name} has none: use bf16")
        if setup.dtype != jnp.bfloat16:
            raise ValueError(f"fp8 activations need the dtype bfloat16 on the {setup.backend.name} backend")
    if setup.backend.native_fp4 and activations != "fp8":
        raise ValueError("native_fp4 needs fp8 activations")
    return dataclasses.replace(setup, activations=activations)


@contextlib.contextmanager
def excused_on_failure(activations: str) -> Iterator[None]:
    """Surrounds a load up to `fit_to_weights`, so that no host waits there for one that has failed."""
    try:
        yield
    except Exception:
        if activations == "fp8" and jax.process_count() > 1:
            hosts.contribute("")
        raise


def fit_to_weights(setup: ModelContext, weights: Weights) -> ModelContext:
    """Finds the experts that the FP8 kernels cannot multiply exactly, and says so. Every host calls this."""
    if setup.activations != "fp8":
        return setup
    stacks = {path: weight for path, weight in weights.items() if isinstance(weight, Weight)}
    formats = {stack.format for stack in stacks.values()}
    unfolded = ", ".join(
        f"{path} in layer {layer}"
        for path, stack in stacks.items()
        if stack.format == "mxfp4"
        for layer in _unfolded_layers(stack, setup.mesh)
    )
    if jax.process_count() > 1:
        unfolded = next(filter(None, hosts.gather(unfolded)), "")
    if formats == {"dense"}:
        logger.warning("The activations stay bf16, since no matrix of this model is quantised")
        return dataclasses.replace(setup, activations="bf16")
    if setup.backend.name != "xla" and "nvfp4" in formats:
        logger.warning("The NVFP4 experts keep bf16 activations, since E4M3 cannot hold their weights exactly")
    if setup.backend.name != "xla" and unfolded:
        logger.warning(
            "The MXFP4 experts keep bf16 activations, since E4M3 cannot hold weights whose scales span more than "
            "2**%d: %s",
            fp8.MXFP4_SPAN,
            unfolded,
        )
    return dataclasses.replace(setup, experts_fold=not unfolded)


def _unfolded_layers(stack: Weight, mesh: jax.sharding.Mesh) -> list[int]:
    """Returns the layers in which one of this host's experts has scales that span too much."""
    check = jax.shard_map(
        lambda stack: fp8.folds_exactly(stack)[None],
        mesh=mesh,
        in_specs=jax.P(None, mesh.axis_names),
        out_specs=jax.P(mesh.axis_names),
        check_vma=False,
    )
    folds = np.concatenate([shard.data for shard in jax.jit(check)(stack).addressable_shards])
    return np.flatnonzero(~folds.all(0)).tolist()
