"""The result of one check."""

from typing import NamedTuple


class Outcome(NamedTuple):
    """What a check found. Its `str` is the line that the command prints."""

    name: str
    passed: bool | None  # None if there was nothing to check
    detail: str

    def __str__(self) -> str:
        word = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        return f"{word:8}{self.name}: {self.detail}"
