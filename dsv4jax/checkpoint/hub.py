"""Finds the files of a source, which is a folder, the bundled `nano`, or one commit of a Hugging Face repository."""

import os
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RevisionResolutionError

from dsv4jax.checkpoint import foreign
from dsv4jax.checkpoint.folder import Folder, as_folder
from dsv4jax.config import PRESETS

type Location = str | os.PathLike[str]

_NANO = Path(__file__).parents[1] / "nano"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def is_hub_id(source: Location) -> bool:
    """Says whether `source` names a Hugging Face repository. A local path of the same name takes precedence."""
    return isinstance(source, str) and _HUB_ID.fullmatch(source) is not None and not Path(source).exists()


def resolve_revision(source: Location, revision: str | None = None) -> str | None:
    """Returns the commit hash of a Hugging Face id, or None for any other source.

    Pass the result on as `revision`, so that the config, the tokenizer and the weights come from one commit. A full
    hash is returned without asking the Hub. If the Hub cannot be reached, the local cache answers.

    Args:
        source: a folder, a Hugging Face id, or `nano`.
        revision: a branch, a tag or a commit hash. By default it is the repository's main branch.
    """
    if revision is not None and (not isinstance(revision, str) or not revision):
        raise ValueError(f"revision must be a branch, a tag or a commit hash, not {revision!r}")
    if not is_hub_id(source):
        if revision is not None:
            raise ValueError(f"revision {revision!r} needs a Hugging Face id, and {source} is not one: leave it out")
        return None
    try:
        return huggingface_hub.resolve_revision(str(source), revision=revision).resolved
    except (OSError, RevisionResolutionError) as error:
        raise _not_supplied(source, error) from error


def fetch(source: Location, revision: str | None, *patterns: str) -> Folder:
    """Returns the folder that `source` names. For a Hugging Face id, it first downloads what matches `patterns`."""
    commit = resolve_revision(source, revision)
    if commit is not None:
        try:
            return Path(huggingface_hub.snapshot_download(str(source), revision=commit, allow_patterns=list(patterns)))
        except OSError as error:
            raise _not_supplied(source, error) from error
    folder = _NANO if source == "nano" else as_folder(source)
    if folder.is_dir():
        return folder
    if source in PRESETS:
        release = f"{PRESETS[str(source)].architecture.name}-{str(source).partition('-')[0].title()}"
        raise FileNotFoundError(
            f"{source} is not a folder, and as a preset it has shapes but no weights: name the checkpoint, "
            f"deepseek-ai/{release}, or ask for random_weights"
        )
    if folder.suffix == ".gguf":
        raise foreign.refusal("GGUF")
    hint = "; name the folder that holds it" if folder.exists() else ""
    raise FileNotFoundError(f"{source} is not a folder, a Hugging Face id such as owner/name, or nano{hint}")


def _not_supplied(source: Location, error: Exception) -> OSError:
    return OSError(f"{source} is not a folder, and Hugging Face did not supply it: {error}")
