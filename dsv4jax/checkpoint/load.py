"""`dsv4jax.load`, and all that it checks before it reads a weight."""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from dsv4jax.checkpoint import foreign, safetensors, tables
from dsv4jax.checkpoint.activations import excused_on_failure, fit_to_weights, with_activations
from dsv4jax.checkpoint.assemble import assemble, bytes_per_device
from dsv4jax.checkpoint.encoder import ENCODER_FILE, bundled_encoder
from dsv4jax.checkpoint.folder import CONFIG, MANIFEST, ORBAX_FOLDER, TOKENIZER
from dsv4jax.checkpoint.hub import fetch, resolve_revision
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.metadata import ADAPTER_CONFIG, read_config, read_tokenizer, refuse_adapter
from dsv4jax.checkpoint.names import release_names
from dsv4jax.checkpoint.orbax import OrbaxWeights
from dsv4jax.checkpoint.quantize import Requantized
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.checkpoint.source import FileWeights, Source
from dsv4jax.checkpoint.stored import StoredWeights
from dsv4jax.config import PRESETS, Config
from dsv4jax.model.context import ModelContext
from dsv4jax.model.model import Model
from dsv4jax.model.token_classes import token_classes
from dsv4jax.parallel import DEFAULT_EXCHANGE, peer_access
from dsv4jax.parallel.dispatch import find_dispatcher
from dsv4jax.parallel.mesh import TENSOR, make_mesh
from dsv4jax.parallel.placement import Placement
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend, resolve
from pallas_kernels.gemm import Format
from pallas_kernels.quantizers import FP4_BLOCK, FP8_BLOCK

__all__ = ["PRESETS", "OpenCheckpoint", "check_tensors", "load", "make_context", "open_checkpoint", "read_config"]

logger = logging.getLogger(__name__)

_DRAFTER_FIELD = "num_nextn_predict_layers"


class OpenCheckpoint(NamedTuple):
    """A checkpoint that is known to fit its config, and whose weights are still unread."""

    setup: ModelContext
    weights: Source
    tokenizer: Tokenizer | None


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
    exchange: str = DEFAULT_EXCHANGE,
    engram_tables: str = "auto",
    activations: str = "bf16",
) -> Model:
    """Loads DeepSeek-V4 or V4.1, with its weights packed as they are stored.

    Args:
        source: a folder, a Hugging Face id, or `nano`, the bundled model. An Orbax checkpoint may be a `gs://` URL.
            With `random_weights`, it may also be `flash`, `pro` or `flash-4.1`.
        mesh: a device count, expert x tensor as in "2x4", or a mesh.
        dtype: of the activations, `bfloat16` or `float32`.
        quantize_cache: True is the released model, whose KV cache and indexer are rounded to FP8 and FP4.
        backend: `auto`, `pallas`, `triton` or `xla`.
        random_weights: makes seeded weights on the devices, and reads only the config and the tokenizer.
        config_overrides: fields of config.json to replace.
        weight_format: requantises the routed experts to `fp8`, `mxfp4` or `nvfp4`, and to FP8 the matrices that the
            release has in FP8. `dense` expands them all to `dtype`, which makes them trainable.
        drafter: whether to load MTP or DSpark. By default `num_nextn_predict_layers` in `config_overrides` decides;
            without that, it is loaded if the checkpoint's weights include one.
        spare_experts: extra expert slots on each device and layer, for replicas of busy experts.
        placement: which device holds which experts, or a file of that. By default they are in order.
        progress: shows a progress bar.
        revision: a branch, a tag or a commit hash of a Hugging Face id. Every file comes from that one commit.
        exchange: how tokens travel to their experts and back: `all_gather`, `ring` for PCIe, or `pulled`.
        engram_tables: where V4.1's tables go: `devices`, `host`, or `auto` for the devices if they have room.
        activations: `fp8` rounds the inputs of quantised matrices as DeepSeek's program does, so that a GPU's prefill
            can use its FP8 tensor cores. `bf16` leaves them as they are.
    """
    if engram_tables not in ("auto", "devices", "host"):
        raise ValueError(f"engram_tables must be auto, devices or host, not {engram_tables!r}")
    if type(spare_experts) is not int or spare_experts < 0:
        raise ValueError(f"spare_experts must be an integer from 0, not {spare_experts!r}")
    dispatcher = find_dispatcher(exchange)
    if not isinstance(placement, Placement | None):
        placement = Placement.load(placement)
    with excused_on_failure(activations):
        setup, stored, tokenizer = open_checkpoint(
            source,
            mesh=mesh,
            dtype=dtype,
            quantize_cache=quantize_cache,
            backend=backend,
            random_weights=random_weights,
            config_overrides=config_overrides,
            drafter=drafter,
            revision=revision,
        )
        setup = with_activations(dataclasses.replace(setup, dispatcher=dispatcher), activations)
        if exchange == "pulled":
            peer_access.require(setup.mesh, setup.backend, setup.config.hidden_size)
        specs = list(weight_specs(setup.config))
        weights = stored
        if weight_format is not None:
            weights = Requantized(stored, specs, format=weight_format, dtype=setup.dtype)
        if placement is not None or spare_experts:
            placement = _fit_placement(setup, placement, spare_experts)
            topology = dataclasses.replace(setup.topology, expert_slots=placement.experts.shape[2])
            setup = dataclasses.replace(setup, topology=topology)
        location: tables.Location = "devices"
        if setup.config.engram:
            other_bytes = bytes_per_device(specs, weights, mesh=setup.mesh, dtype=setup.dtype, placement=placement)
            location = tables.choose_location(engram_tables, specs, mesh=setup.mesh, other_bytes=other_bytes)

        kernels = f"the {setup.backend.name} backend and {activations} activations"
        logger.info("Loading %s on %d devices, with %s", source, setup.mesh.size, kernels)
        start = time.perf_counter()
        arrays = assemble(
            specs,
            weights,
            mesh=setup.mesh,
            dtype=setup.dtype,
            progress=progress,
            placement=placement,
            table_location=location,
        )
        if isinstance(stored, FileWeights):
            gigabytes = stored.bytes_read / 1e9
            logger.info("Loaded %.3f GB of weights, at %.2f GB/s", gigabytes, gigabytes / (time.perf_counter() - start))
        setup = fit_to_weights(setup, arrays)
    return Model(setup, arrays, tokenizer=tokenizer, placement=placement)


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
) -> OpenCheckpoint:
    """Does all of `load` that comes before reading a weight. Its arguments are those of `load`."""
    commit = resolve_revision(source, revision)
    overrides = config_overrides or {}
    tokenizer = None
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
    # A drafter cannot predict what random weights or a cut model will say.
    wants_drafter = not (random_weights or fewer_layers) if drafter is None else drafter
    draft_layers = config.num_nextn_predict_layers or (1 if random_weights else 0)
    config = config.override({**overrides, _DRAFTER_FIELD: draft_layers if wants_drafter else 0})
    setup = make_context(config, mesh=mesh, dtype=dtype, quantize_cache=quantize_cache, backend=backend)
    if config.engram and tokenizer is not None:
        token_classes(config, tokenizer)  # A wrong tokenizer is refused before any weight is fetched.
    elif config.engram and not random_weights:
        raise FileNotFoundError(f"{source} has no {TOKENIZER}, from which Engram derives its token classes")

    weights: Source
    if random_weights:
        logger.warning("%s has seeded random weights: it exercises the engine, and its text means nothing", source)
        weights = SeededWeights(config.n_routed_experts, setup.dtype)
    elif (folder / MANIFEST).exists():
        weights = OrbaxWeights(fetch(source, commit, f"{ORBAX_FOLDER}/*"), config, setup.dtype)
    elif isinstance(folder, Path):
        raw_config = safetensors.read_json(folder / CONFIG)
        foreign.refuse_foreign_config(raw_config)
        fetch(source, commit, "*.safetensors", safetensors.INDEX)
        setup, weights = _open_safetensors(folder, setup, raw_config=raw_config, fewer_layers=fewer_layers)
    else:
        raise ValueError(f"{source} has no {MANIFEST}, and only Orbax is read from a bucket: copy it to a local folder")
    if drafter and not setup.config.drafter:
        raise ValueError(f"{source} has no drafter")
    return OpenCheckpoint(setup, weights, tokenizer)


def make_context(
    config: Config,
    mesh: int | str | Mesh,
    dtype: DTypeLike,
    quantize_cache: bool,
    backend: str | Backend,
    *,
    exchange: str = DEFAULT_EXCHANGE,
) -> ModelContext:
    """Checks `load`'s options against a config, and returns the context of a model with its experts in order."""
    if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
        raise ValueError(f"dtype must be bfloat16 or float32, not {dtype!r}")
    if quantize_cache:
        _check_cache_blocks(config)
    mesh = make_mesh(mesh, config)
    draft_experts = config.draft_layers.n_routed_experts
    if draft_experts % mesh.size:
        raise ValueError(
            f"{mesh.size} devices do not divide the drafter's {draft_experts} experts (dspark_n_routed_experts): "
            "choose a count that does, or load the model without its drafter"
        )
    topology = Topology(mesh.size, config.n_routed_experts // mesh.size, mesh.shape[TENSOR])
    return ModelContext(
        config=config,
        mesh=mesh,
        topology=topology,
        dtype=jnp.dtype(dtype),
        quantize_cache=quantize_cache,
        backend=resolve(backend, mesh.local_devices[0]),
        dispatcher=find_dispatcher(exchange),
    )


def check_tensors(
    setup: ModelContext, tensors: Mapping[str, safetensors.Tensor], fewer_layers: bool = False
) -> StoredWeights:
    """Matches a checkpoint's headers with the model's weights, in both directions.

    Args:
        tensors: by their release names.
        fewer_layers: allows the checkpoint to have layers past the model's last.
    """
    stored = StoredWeights(tensors, setup.config, setup.dtype)
    unused = stored.unused
    if fewer_layers:
        kept = tuple(f"layers.{layer.index}." for layer in setup.config.layers)
        unused = [name for name in unused if name.startswith(kept) or not name.startswith("layers.")]
    if unused:
        model = setup.config.architecture.name
        examples = ", ".join(unused[:5])
        raise ValueError(f"{model} with this config has no place for {len(unused)} tensors: {examples}")
    return stored


def _open_safetensors(
    folder: Path, setup: ModelContext, *, raw_config: Mapping[str, Any], fewer_layers: bool
) -> tuple[ModelContext, StoredWeights]:
    """Reads and checks the headers. The context that it returns has no drafter if the tensors have none."""
    tensors = release_names(safetensors.read_headers(folder))
    if "embed.weight" not in tensors:
        refuse_adapter(folder)
    elif (folder / ADAPTER_CONFIG).exists():
        logger.warning("%s holds a PEFT adapter beside the model, and the adapter is not applied", folder)
    if not any(name.startswith("mtp.") for name in tensors):  # transformers drops them, and keeps the field
        setup = dataclasses.replace(setup, config=setup.config.override({_DRAFTER_FIELD: 0}))
    try:
        return setup, check_tensors(setup, tensors, fewer_layers)
    except ValueError as error:
        raise foreign.explain(error, raw_config, tensors) from None


def _check_cache_blocks(config: Config) -> None:
    if config.architecture.narrow_cache:
        if config.head_dim % 64 or config.index_head_dim % 64:
            widths = f"{config.head_dim} and {config.index_head_dim}"
            raise ValueError(f"quantize_cache needs head_dim and index_head_dim in blocks of 64, not {widths}")
        return
    unrotated = config.head_dim - config.qk_rope_head_dim
    if unrotated < FP8_BLOCK or unrotated % FP8_BLOCK:
        raise ValueError(f"quantize_cache needs head_dim - qk_rope_head_dim in blocks of {FP8_BLOCK}, not {unrotated}")
    width = config.index_head_dim
    if any(layer.has_indexer for layer in config.layers) and (width < FP4_BLOCK or width.bit_count() != 1):
        raise ValueError(f"quantize_cache needs index_head_dim to be a power of two from {FP4_BLOCK}, not {width}")


def _fit_placement(setup: ModelContext, placement: Placement | None, spare_experts: int) -> Placement:
    """Returns the given placement, or else one in order, with room for the spare experts."""
    config = setup.config
    own_experts = setup.topology.expert_slots
    other_experts = config.n_routed_experts - own_experts
    if spare_experts > other_experts:
        raise ValueError(f"spare_experts is {spare_experts}, and the other devices have only {other_experts} experts")
    sizes = (config.num_hidden_layers, config.n_routed_experts, setup.mesh.size)
    placement = (placement or Placement.in_order(*sizes)).widened(own_experts + spare_experts)
    placement.check_fits(*sizes)
    return placement
