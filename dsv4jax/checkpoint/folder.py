"""The folder that a save fills, on a disk or in a bucket. It is marked until it is whole, and `load` refuses it so."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath
from tokenizers import Tokenizer

from dsv4jax.checkpoint.safetensors import INDEX

type Folder = Path | epath.Path  # the second is in a bucket

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
MANIFEST = "dsv4jax.json"  # only an Orbax checkpoint has one
ORBAX_FOLDER = "orbax"
_MARK = "INCOMPLETE"
_REMOVAL_TRIES = 10
_BUCKET = "gs://"


def as_folder(location: str | os.PathLike[str]) -> Folder:
    """Returns a path in a bucket for a `gs://` URL, and a local path for anything that is not a URL."""
    name = os.fspath(location)
    if name.startswith(_BUCKET):
        return epath.Path(name)
    if "://" in name:
        raise ValueError(f"{name} is a URL, and the only ones that name a checkpoint begin with {_BUCKET}")
    return Path(name).expanduser()


def refuse_incomplete(folder: Folder) -> None:
    """Raises if a save into `folder` has begun and has not finished."""
    if (folder / _MARK).exists():
        raise ValueError(f"{folder} holds a save that was interrupted or is still running; if it has ended, delete it")


def refuse_taken(folder: Folder) -> None:
    """Raises unless `folder` is new or empty."""
    refuse_incomplete(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; a save never overwrites anything")


@contextlib.contextmanager
def new_checkpoint(folder: Folder, config: Mapping[str, Any], tokenizer: Tokenizer | None) -> Iterator[None]:
    """Opens a checkpoint for the body to write its weights into, and then completes it.

    config.json comes last, so that other programs cannot load half a checkpoint either. After an error, such as a full
    disk, what was written is removed, and the save can simply be repeated.
    """
    refuse_taken(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / _MARK, b"dsv4jax has not finished writing this checkpoint.\n")
    try:
        yield
        if tokenizer is not None:
            write_file(folder / TOKENIZER, tokenizer.to_str().encode())
        write_json(folder / CONFIG, config)
    except Exception:
        with contextlib.suppress(OSError):  # the mark goes last, and the first error is the one to report
            _remove_checkpoint(folder)
        raise
    (folder / _MARK).unlink()


def write_json(file: Folder, value: Mapping[str, Any]) -> None:
    """Writes a new file of JSON."""
    write_file(file, json.dumps(value, indent=1).encode() + b"\n")


def write_file(file: Folder, content: bytes) -> None:
    """Writes a new file, which is stored for good when this returns."""
    if not isinstance(file, Path):
        file.write_bytes(content)
        return
    stream = file.open("xb")
    try:
        with stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        file.unlink()
        raise OSError(error.errno, error.strerror, str(file)) from None


def _remove_checkpoint(folder: Folder) -> None:
    """Removes the files that a save writes, and no others."""
    arrays = folder / ORBAX_FOLDER
    # Orbax's other writes go on for a moment after one has failed, and may add a file during the removal.
    for tries_left in reversed(range(_REMOVAL_TRIES)):
        try:
            if arrays.exists():
                shutil.rmtree(arrays) if isinstance(arrays, Path) else arrays.rmtree()
            break
        except OSError:
            if not tries_left:
                raise
            time.sleep(0.2)
    for pattern in ("model-*.safetensors", INDEX, MANIFEST, TOKENIZER, CONFIG, _MARK):
        for file in folder.glob(pattern):
            file.unlink()
