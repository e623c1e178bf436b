"""The folder that a save fills. It is marked until it is whole, and `load` refuses a marked one."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

MANIFEST = "dsv4jax.json"  # only an Orbax checkpoint has one
ORBAX_FOLDER = "orbax"
_MARK = "INCOMPLETE"


def refuse_incomplete(folder: Path) -> None:
    if (folder / _MARK).exists():
        raise ValueError(f"{folder} holds a save that was interrupted or is still running; if it has ended, delete it")


def refuse_taken(folder: Path) -> None:
    refuse_incomplete(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; a save never overwrites anything")


@contextlib.contextmanager
def new_checkpoint(folder: Path, config: Mapping[str, Any], tokenizer: Tokenizer | None) -> Iterator[None]:
    """The body writes the weights. config.json comes last, so other programs cannot load half a checkpoint either."""
    refuse_taken(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / _MARK, [b"dsv4jax has not finished writing this checkpoint.\n"])
    yield
    if tokenizer is not None:
        write_file(folder / "tokenizer.json", [tokenizer.to_str().encode()])
    write_json(folder / "config.json", config)
    (folder / _MARK).unlink()


def write_json(file: Path, value: Mapping[str, Any]) -> None:
    write_file(file, [json.dumps(value, indent=1).encode(), b"\n"])


def write_file(file: Path, pieces: Iterable[bytes]) -> None:
    """The file must be new, and is on the disk when this returns."""
    with file.open("xb") as stream:
        stream.writelines(pieces)
        stream.flush()
        os.fsync(stream.fileno())
