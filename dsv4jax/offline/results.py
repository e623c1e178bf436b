"""The file of results: a JSON record for each line of the input, in the order in which they finished.

Each result carries the settings that it was made with, so the file itself says whether a run may add to it.
"""

import contextlib
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from dsv4jax.offline.requests import ID_PREFIX, Line

logger = logging.getLogger(__name__)

type Record = dict[str, Any]
type Settings = Mapping[str, Any]  # by name, the JSON value of everything that changes a model's answers

_RECORD_START = f'{{"id": "{ID_PREFIX}'.encode()
# The fields of `usage` that add up to a request's length, in any of the protocols.
_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "input_tokens", "cache_read_input_tokens", "output_tokens")


class ResultFile:
    """The output of one run, locked against other runs until it is closed. Use it in a `with` statement.

    Opening it checks any earlier results, and changes nothing. `start` then prepares it for `append`.

    Args:
        path: The file, which need not exist.
        lines: The whole input.
        settings: Those of this run. `activations` of `auto` gives way to that of any earlier result.

    Attributes:
        todo: The lines that have no result yet.
        settings: What each new result will record.

    Raises:
        ValueError: If the file holds anything but results of these lines, made with these settings.
    """

    def __init__(self, path: Path, lines: Sequence[Line], settings: Settings) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file, so a run could not resume from it")
        self._path = path.resolve()
        self.settings = dict(settings)
        self._line_numbers = {line.id: line.number for line in lines}
        with contextlib.ExitStack() as files:
            self._file = files.enter_context(self._locked(self._path))
            done = self._check_earlier_results()
            self._files = files.pop_all()
        self.todo = [line for line in lines if line.id not in done]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def start(self, max_context: int | None) -> None:
        """Takes out failures and a torn last line, which run again, and brings the results' line numbers up to date.

        Args:
            max_context: The engine's limit, which is known only once the model is loaded. None if nothing will run.
        """
        scratch = self._path.with_name(f".{self._path.name}.tmp")
        try:
            with self._naming_the_file():
                rewritten = self._files.enter_context(self._locked(scratch))
                rewritten.truncate(0)
                for record in self._earlier_results():
                    if max_context is not None:
                        self._check_max_context(record, max_context)
                    _write(rewritten, record | {"line": self._line_numbers[record["id"]]})
                os.fsync(rewritten.fileno())
                shutil.copymode(self._path, scratch)
                scratch.replace(self._path)
        finally:
            scratch.unlink(missing_ok=True)
        self._file = rewritten
        self.settings["max_context"] = max_context

    def append(self, record: Record) -> None:
        """Adds a record, whole or not at all."""
        with self._naming_the_file():
            size = self._file.seek(0, os.SEEK_END)
            try:
                _write(self._file, record | {"settings": self.settings})
            except OSError:
                self._file.truncate(size)
                raise

    def _check_earlier_results(self) -> set[str]:
        """Returns the ids of the lines that are done."""
        done = set()
        unchecked = 0
        for record in self._earlier_results():
            if record["id"] not in self._line_numbers or record["id"] in done:
                raise ValueError(
                    f"{self._path} holds a result (for line {record['line']}) that matches no line of this input; "
                    "use another output file, or restore the input"
                )
            done.add(record["id"])
            unchecked += "settings" not in record
            earlier = {"adapter": None, "activations": "bf16", **_settings_of(record)}  # unless a result says otherwise
            if self.settings.get("activations") == "auto":
                self.settings["activations"] = earlier["activations"]
            differences = [
                f"{name} was {json.dumps(earlier[name])} and is now {json.dumps(value)}"
                for name, value in self.settings.items()
                if earlier.get(name, value) != value
            ]
            if differences:
                raise self._mismatch("; ".join(differences))
        if unchecked:
            logger.warning(
                "%d results in %s do not record their settings, so only their model's name is checked",
                unchecked,
                self._path,
            )
        return done

    def _check_max_context(self, record: Record, max_context: int) -> None:
        """Allows a higher limit, for retrying prompts that were too long, unless the old one may have cut a reply."""
        earlier = _settings_of(record).get("max_context")
        if earlier is None or earlier == max_context:
            return
        difference = f"max_context was {earlier} and is now {max_context}"
        if max_context < earlier:
            raise self._mismatch(difference)
        usage = record["response"]["body"].get("usage") or {}
        if sum(count for name, count in usage.items() if name in _TOKEN_COUNTS and count) >= earlier:
            raise self._mismatch(f"{difference}, and line {record['line']} reached the old limit")

    def _mismatch(self, difference: str) -> ValueError:
        return ValueError(
            f"{self._path} holds results that were made with other settings: {difference}. "
            "Restore the settings, or use another output file"
        )

    def _earlier_results(self) -> Iterator[Record]:
        """Yields the file's results, and skips its failures."""
        with open(self._file.fileno(), "rb", closefd=False) as buffered:
            buffered.seek(0)
            for number, raw in enumerate(buffered, 1):
                match _decode(raw):
                    case {"id": str(), "line": int(), "error": None, "response": {"body": dict()}} as record:
                        yield record
                    case {"id": str(), "line": int(), "error": dict()}:
                        continue
                    case None if raw.isspace() or _is_torn(raw):
                        continue
                    case _:
                        raise ValueError(
                            f"line {number} of {self._path} is not a result of this command; use another output file"
                        )

    @contextlib.contextmanager
    def _locked(self, path: Path) -> Iterator[BinaryIO]:
        """Opens a file without a buffer, so that a write that fails does so at once and leaves nothing pending."""
        with path.open("a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing to {self._path}") from None
            yield file

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None


def _settings_of(record: Record) -> Settings:
    """Returns a result's settings. dsv4jax 0.1 kept none, but its replies name their model."""
    if isinstance(record.get("settings"), dict):
        return record["settings"]
    body = record["response"]["body"]
    return {"model": body["model"]} if "model" in body else {}


def _decode(raw: bytes) -> Any:
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        return None


def _is_torn(raw: bytes) -> bool:
    """Says whether `raw` is the start of a record whose writer was killed."""
    return not raw.endswith(b"\n") and _RECORD_START.startswith(raw[: len(_RECORD_START)])


def _write(file: BinaryIO, record: Record) -> None:
    # ASCII only, since some readers also split lines at Unicode's separators.
    remaining = memoryview(json.dumps(record).encode() + b"\n")
    while remaining:
        remaining = remaining[file.write(remaining) :]
