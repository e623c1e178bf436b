"""`dsv4jax.load`."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from dsv4jax.checkpoint import safetensors
from dsv4jax.checkpoint.assemble import Source, assemble
from dsv4jax.checkpoint.encoder import ENCODER_FILE, bundled_encoder
from dsv4jax.checkpoint.folder import MANIFEST, ORBAX_FOLDER
from dsv4jax.checkpoint.hub import fetch, resolve_revision
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.metadata import TOKENIZER, read_config, read_tokenizer
from dsv4jax.checkpoint.names import release_names
from dsv4jax.checkpoint.placed import Placed
from dsv4jax.checkpoint.quantize import Requantized
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.checkpoint.stored import StoredWeights
from dsv4jax.config import PRESETS, SPARSE_RATIO, Config
from dsv4jax.model.model import Model
from dsv4jax.model.parts import ModelContext
from dsv4jax.parallel.mesh import TENSOR, make_mesh
from dsv4jax.parallel.placement import Placement
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend, resolve
from pallas_kernels.gemm import Format
from pallas_kernels.quantizers import FP4_BLOCK, FP8_BLOCK

logger = logging.getLogger(__name__)

__all__ = ["PRESETS", "check_tensors", "load", "make_context", "open_checkpoint", "read_config"]

_DRAFTER_FIELD = "num_nextn_predict_layers"


def load(
    source: str | os.PathLike[str] = "nano",
    mesh: int | str | Mesh = 1,
    dtype: DTypeLike = "bfloat16",
    quantize_cache: bool = True,
    backend: str | Backend = "auto",
    *,
    random_weights: bool = False,
    config_overrides: Mapping[str, Any] | None = None,
    weight_format: Format | None = None,
    drafter: bool | None = None,
    spare_experts: int = 0,
    placement: Placement | str | os.PathLike[str] | None = None,
    progress: bool = False,
    revision: str | None = None,
) -> Model:
    """Loads DeepSeek-V4, with its weights packed as they are stored.

    Args:
        source: a folder, a Hugging Face id, or `nano`, the bundled model. With `random_weights`, also `flash` or `pro`.
        mesh: a device count, expert x tensor as in "2x4", or a mesh.
        dtype: of the activations, `bfloat16` or `float32`.
        quantize_cache: True is the released model, with FP8 cache rows and an FP4 indexer.
        backend: `auto`, `pallas`, `triton` or `xla`.
        random_weights: makes seeded weights on the devices, and reads only the config and the tokenizer.
        config_overrides: fields of config.json to replace.
        weight_format: requantises the routed experts to `fp8`, `mxfp4` or `nvfp4`, and to FP8 the matrices that the
            release has in FP8. `dense` expands them all to `dtype`, which makes them trainable.
        drafter: whether to load MTP or DSpark. By default `num_nextn_predict_layers` in `config_overrides` decides;
            without that, it is loaded if the checkpoint's weights include one.
        spare_experts: places on each device and layer for extra copies of busy experts.
        placement: which device holds which experts, or a file of that. By default they are in order.
        progress: shows a progress bar.
        revision: a branch, a tag or a commit hash of a Hugging Face id. Every file comes from that one commit.
    """
    if type(spare_experts) is not int or spare_experts < 0:
        raise ValueError(f"spare_experts must be an integer from 0, not {spare_experts!r}")
    if not isinstance(placement, Placement | None):
        placement = Placement.load(placement)
    setup, weights, tokenizer = open_checkpoint(
        source, mesh, dtype, quantize_cache, backend, random_weights, config_overrides, drafter, revision
    )
    if weight_format is not None:
        weights = Requantized(weights, weight_specs(setup.config), weight_format, setup.dtype)
    if spare_experts > (elsewhere := setup.config.n_routed_experts - setup.topology.expert_slots):
        raise ValueError(f"spare_experts is {spare_experts}, and the other devices have only {elsewhere} experts")
    if placement or spare_experts:
        sizes = setup.config.num_hidden_layers, setup.config.n_routed_experts, setup.mesh.size
        placement = (placement or Placement.in_order(*sizes)).widened(setup.topology.expert_slots + spare_experts)
        placement.check_fits(*sizes)
        setup = dataclasses.replace(
            setup, topology=dataclasses.replace(setup.topology, expert_slots=placement.experts.shape[2])
        )
        weights = Placed(weights, placement)
    logger.info("Loading %s on %d devices, with the %s backend", source, setup.mesh.size, setup.backend.name)
    arrays = assemble(weight_specs(setup.config), weights, setup.mesh, setup.dtype, progress=progress)
    return Model(setup, arrays, tokenizer, placement)


def open_checkpoint(
    source: str | os.PathLike[str],
    mesh: int | str | Mesh,
    dtype: DTypeLike,
    quantize_cache: bool,
    backend: str | Backend,
    random_weights: bool = False,
    config_overrides: Mapping[str, Any] | None = None,
    drafter: bool | None = None,
    revision: str | None = None,
) -> tuple[ModelContext, Source, Tokenizer | None]:
    """All of `load` that comes before reading a weight."""
    folder, tokenizer, overrides = None, None, config_overrides or {}
    commit = resolve_revision(source, revision)
    if random_weights and isinstance(source, str) and source in PRESETS:
        config = PRESETS[source]
    else:
        config = read_config(source, commit)
        folder = fetch(source, commit, TOKENIZER, MANIFEST, ENCODER_FILE)
        config = dataclasses.replace(config, chat_encoder=bundled_encoder(folder) or config.chat_encoder)
        tokenizer = read_tokenizer(folder)
    fewer_layers = "num_hidden_layers" in overrides
    if drafter is None and _DRAFTER_FIELD in overrides:
        drafter = config.override({_DRAFTER_FIELD: overrides[_DRAFTER_FIELD]}).drafter is not None
    # A drafter cannot guess what random weights or a cut model will say.
    wanted = not (random_weights or fewer_layers) if drafter is None else drafter
    drafts = max(config.num_nextn_predict_layers, random_weights) if wanted else 0
    config = config.override({**overrides, _DRAFTER_FIELD: int(drafts)})
    setup = make_context(config, mesh, dtype, quantize_cache, backend)

    weights: Source
    if random_weights:
        logger.warning("%s has seeded random weights: it exercises the engine, and its text means nothing", source)
        weights = SeededWeights(config.n_routed_experts, setup.dtype)
    elif folder and (folder / MANIFEST).exists():
        from dsv4jax.checkpoint.orbax import OrbaxWeights  # takes seconds to import

        weights = OrbaxWeights(fetch(source, commit, f"{ORBAX_FOLDER}/*"), list(weight_specs(config)), setup.dtype)
    else:
        tensors = safetensors.read_headers(fetch(source, commit, "*.safetensors", safetensors.INDEX))
        if not any(name.startswith("mtp.") for name in tensors):  # transformers drops them, and keeps the field
            setup = dataclasses.replace(setup, config=config.override({_DRAFTER_FIELD: 0}))
        weights = check_tensors(setup, tensors, fewer_layers)
    if drafter and not setup.config.drafter:
        raise ValueError(f"{source} has no drafter")
    return setup, weights, tokenizer


def make_context(
    config: Config, mesh: int | str | Mesh, dtype: DTypeLike, quantize_cache: bool, backend: str | Backend
) -> ModelContext:
    if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
        raise ValueError(f"dtype must be bfloat16 or float32, not {dtype!r}")
    plain, key = config.head_dim - config.qk_rope_head_dim, config.index_head_dim
    if quantize_cache and (plain < FP8_BLOCK or plain % FP8_BLOCK):
        raise ValueError(f"quantize_cache needs head_dim - qk_rope_head_dim in blocks of {FP8_BLOCK}, not {plain}")
    if quantize_cache and SPARSE_RATIO in config.ratios and (key < FP4_BLOCK or key & (key - 1)):
        raise ValueError(f"quantize_cache needs index_head_dim to be a power of two from {FP4_BLOCK}, not {key}")
    mesh = make_mesh(mesh, config)
    topology = Topology(mesh.size, config.n_routed_experts // mesh.size, mesh.shape[TENSOR])
    return ModelContext(
        config, mesh, topology, jnp.dtype(dtype), quantize_cache, resolve(backend, mesh.local_devices[0])
    )


def check_tensors(
    setup: ModelContext, tensors: Mapping[str, safetensors.Tensor], fewer_layers: bool = False
) -> StoredWeights:
    """Matches a checkpoint's headers with the model's weights, in both directions."""
    config = setup.config
    stored = StoredWeights(release_names(tensors), weight_specs(config), config.n_routed_experts, setup.dtype)
    kept = tuple(f"layers.{layer}." for layer in range(config.num_hidden_layers))
    unused = [
        name for name in stored.unused if not (fewer_layers and name.startswith("layers.")) or name.startswith(kept)
    ]
    if unused:
        raise ValueError(
            f"DeepSeek-V4 with this config has no place for {len(unused)} tensors: {', '.join(unused[:5])}"
        )
    return stored
