"""Identifies a checkpoint by its content, quickly, wherever its folder lies and whenever it was copied."""

import hashlib
import os
from pathlib import Path

from dsv4jax.checkpoint.folder import MANIFEST, ORBAX_FOLDER
from dsv4jax.checkpoint.metadata import ADAPTER_CONFIG, CONFIG, TOKENIZER
from dsv4jax.checkpoint.peft import ADAPTER_WEIGHTS

# The files that decide a model's answers. Others may come and go, such as the results themselves.
_SMALL_FILES = (CONFIG, TOKENIZER, MANIFEST)
_WEIGHT_FILES = ("*.safetensors", f"{ORBAX_FOLDER}/**/*")
# Reading Flash whole would take minutes. In one of its shards the samples are about 14 MB apart, which is less than the
# size of the large attention matrices that fine-tuning changes.
_SAMPLES_PER_FILE = 256
_SAMPLE_BYTES = 4096
_DIGITS = 16


def of_file(file: Path) -> str:
    """Returns a digest of all of a small file."""
    return hashlib.sha256(file.read_bytes()).hexdigest()[:_DIGITS]


def of_adapter(folder: Path) -> str:
    """Returns a digest of all of an adapter."""
    return f"{of_file(folder / ADAPTER_CONFIG)}-{of_file(folder / ADAPTER_WEIGHTS)}"


def of_checkpoint(folder: Path) -> str:
    """Returns a digest of a checkpoint's config and tokenizer, and of evenly spaced samples of its weights."""
    digest = hashlib.sha256()
    for name in _SMALL_FILES:
        if (folder / name).is_file():
            digest.update(f"{name} {of_file(folder / name)}".encode())
    weight_files = sorted(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern) if file.is_file())
    for file in weight_files:
        size = file.stat().st_size
        digest.update(os.fsencode(f"{file.relative_to(folder)} {size}"))
        with file.open("rb", buffering=0) as stream:
            for offset in range(0, size, max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)):
                digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:_DIGITS]
