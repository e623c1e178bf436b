"""Tells which release's chat encoder a checkpoint was trained with. V4's two word reasoning effort differently."""

import logging
import re
from pathlib import Path

from dsv4jax.checkpoint.folder import Folder
from dsv4jax.checkpoint.hub import Location, fetch, resolve_revision
from dsv4jax.checkpoint.metadata import read_config
from dsv4jax.config import PRESETS, Encoder, encoder_of

logger = logging.getLogger(__name__)

ENCODER_FILE = "encoding/encoding_dsv4.py"
_DEFINED_IN_0731 = re.compile(rb"^REASONING_EFFORT_PROMPTS\s*[:=]", re.MULTILINE)


def detect_encoder(source: Location, revision: str | None = None) -> Encoder:
    """Returns `v41` for V4.1. For V4, returns the encoder that the checkpoint bundles, or else the config's.

    Args:
        source: a folder, a Hugging Face id, `nano`, or a preset.
        revision: a branch, a tag or a commit hash of a Hugging Face id.
    """
    commit = resolve_revision(source, revision)
    if source in PRESETS and not Path(source).is_dir():
        return encoder_of(PRESETS[str(source)])
    config = read_config(source, commit)
    if config.is_v41:
        return "v41"
    bundled = bundled_encoder(fetch(source, commit, ENCODER_FILE))
    if bundled is not None:
        return bundled
    if config.chat_encoder is not None:
        return config.chat_encoder
    if config.dspark_block_size is None:
        logger.info("%s has no %s and no DSpark drafter, so it gets the first release's encoder", source, ENCODER_FILE)
        return "first"
    logger.warning(
        "%s has no %s. It has a DSpark drafter, so it gets the 0731 encoder; a -DSpark checkpoint needs the first",
        source,
        ENCODER_FILE,
    )
    return "0731"


def bundled_encoder(folder: Folder) -> Encoder | None:
    """Returns the release of the encoder in `folder`, if there is one. The file is read as text, and never run."""
    file = folder / ENCODER_FILE
    if not file.exists():
        return None
    return "0731" if _DEFINED_IN_0731.search(file.read_bytes()) else "first"
