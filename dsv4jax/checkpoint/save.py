"""`dsv4jax.save`, and the conversion of a checkpoint that is never loaded whole."""

import logging
import os
from pathlib import Path
from typing import Literal

import jax
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from dsv4jax.checkpoint import export
from dsv4jax.checkpoint.assemble import Source
from dsv4jax.checkpoint.folder import new_checkpoint
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import open_checkpoint
from dsv4jax.checkpoint.quantize import Requantized
from dsv4jax.checkpoint.resident import ResidentWeights
from dsv4jax.model.model import Model
from dsv4jax.model.parts import ModelContext
from dsv4jax.progress import progress_bar
from pallas_kernels.gemm import Format

logger = logging.getLogger(__name__)

type Container = Literal["orbax", "safetensors"]


def save(
    model: Model,
    folder: str | os.PathLike[str],
    format: Container = "orbax",
    *,
    weight_format: Format | None = None,
    progress: bool = False,
) -> None:
    """Writes a checkpoint that `load` restores on any mesh, a layer at a time.

    Args:
        folder: must be new or empty.
        format: `orbax`, or `safetensors` for the release's own names and layout.
        weight_format: as in `load`. By default every weight is restored bit for bit.
        progress: shows a progress bar.
    """
    if not isinstance(model, Model):
        raise TypeError(f"save takes a model and then a folder, not {type(model).__name__} first")
    _write(model.setup, ResidentWeights(model), model.tokenizer, folder, format, weight_format, progress)


def convert(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    format: Container = "orbax",
    *,
    weight_format: Format | None = None,
    dtype: DTypeLike = "bfloat16",
    progress: bool = False,
    revision: str | None = None,
) -> None:
    """Equals `save(load(source), folder)`, but needs memory for one layer only."""
    setup, weights, tokenizer = open_checkpoint(source, 1, dtype, False, "xla", revision=revision)
    _write(setup, weights, tokenizer, folder, format, weight_format, progress)


def _write(
    setup: ModelContext,
    source: Source,
    tokenizer: Tokenizer | None,
    destination: str | os.PathLike[str],
    format: Container,
    weight_format: Format | None,
    progress: bool,
) -> None:
    if format not in ("orbax", "safetensors"):
        raise ValueError(f"format must be orbax or safetensors, not {format!r}")
    if jax.process_count() > 1:
        raise NotImplementedError(f"a save runs in one process, and JAX has {jax.process_count()}")
    if "://" in str(destination):
        raise ValueError(f"a save goes to a local folder, not to {destination}")
    folder, weights = Path(destination).expanduser().resolve(), list(weight_specs(setup.config))
    if weight_format is not None:
        source = Requantized(source, weights, weight_format, setup.dtype)
    config = setup.config.to_json() | export.config_fields(weights, source) | {"torch_dtype": setup.dtype.name}
    with (
        new_checkpoint(folder, config, tokenizer),
        progress_bar("Saving weights", sum(len(stack.layers) for stack in weights), progress) as advance,
    ):
        if format == "safetensors":
            export.write_shards(folder, export.release_tensors(weights, source, setup.mesh, advance))
        else:
            from dsv4jax.checkpoint import orbax  # takes seconds to import

            orbax.write(folder, weights, source, setup.mesh, advance)
    logger.info("Saved to %s", folder)
