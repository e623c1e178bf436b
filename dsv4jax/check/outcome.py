from typing import NamedTuple


class Outcome(NamedTuple):
    name: str
    passed: bool | None  # None if there was nothing to check
    detail: str
