"""Reads the small files that lie beside a checkpoint's weights: its config and its tokenizer."""

from tokenizers import Tokenizer

from dsv4jax.checkpoint import foreign
from dsv4jax.checkpoint.folder import CONFIG, TOKENIZER, Folder, refuse_incomplete
from dsv4jax.checkpoint.hub import Location, fetch
from dsv4jax.checkpoint.safetensors import read_json, refuse_lfs_pointer
from dsv4jax.config import Config

ADAPTER_CONFIG = "adapter_config.json"  # PEFT's


def read_config(source: Location, revision: str | None = None) -> Config:
    """Reads a checkpoint's config, and fetches none of its weights.

    Args:
        source: a folder, a Hugging Face id, or `nano`.
        revision: a branch, a tag or a commit hash of a Hugging Face id.
    """
    folder = fetch(source, revision, CONFIG, ADAPTER_CONFIG)
    refuse_incomplete(folder)
    file = folder / CONFIG
    if not file.exists():
        refuse_adapter(folder)
        if any(folder.glob("*.gguf")):
            raise foreign.refusal("GGUF")
    raw = read_json(file)
    try:
        return Config.from_json(raw)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def refuse_adapter(folder: Folder) -> None:
    """Raises if the folder, which lacks a model's files, is one that PEFT saved."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
    raise ValueError(
        f"{folder} holds a PEFT adapter, not a model: load {base}, and give this folder to "
        "dsv4jax.load_adapter or --adapter"
    )


def read_tokenizer(folder: Folder) -> Tokenizer | None:
    """Reads the folder's tokenizer, if it has one."""
    file = folder / TOKENIZER
    if not file.exists():
        return None
    refuse_lfs_pointer(file)
    content = file.read_bytes()
    try:
        return Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # the package raises nothing narrower
        raise ValueError(f"{file} is not a tokenizer: {error}") from None
