"""Tuning tables: kernel configs that were measured on a GPU, and that take precedence over each op's planner.

`python -m bench.tune` writes them. A table outlives the kernels that it was measured on, so an entry that no longer
applies never stops the table from opening. It is skipped with a warning, and the planner chooses in its place.
"""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pallas_kernels.backend import Backend, Gpu

logger = logging.getLogger(__name__)

VERSION = 1  # of the file's layout; a change to a kernel raises its entry in REVISIONS instead
SHIPPED = Path(__file__).with_name("tuning.json")
MAX_RELATIVE_ERROR = 6.7e-3  # of a kernel against its float32 reference

FIRST_REVISION = 1  # what an entry without a revision was measured on
# By op and kernel. Raise one when its kernel changes enough to make earlier measurements misleading.
REVISIONS = {
    ("attention", "pallas"): 1,
    ("attention", "triton"): 1,
    ("gemm", "pallas"): 1,
    ("gemm", "triton"): 1,
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """The fastest config of one op's kernel, for one exact shape on one kind of GPU.

    `shape` and `config` hold the fields of the op's shape and config dataclasses, so those fields' names are part of
    the file format. `revision` defaults to the kernel's current one.
    """

    gpu: str
    op: str
    kernel: str
    shape: dict
    config: dict
    us: float
    revision: int = 0

    def __post_init__(self) -> None:
        if not self.revision:
            object.__setattr__(self, "revision", REVISIONS.get((self.op, self.kernel), FIRST_REVISION))

    @property
    def key(self) -> str:
        """What the entry is a measurement of. A table uses one entry for each key."""
        return json.dumps([self.gpu, self.op, self.kernel, self.shape], sort_keys=True)


def gpu_name(gpu: Gpu) -> str:
    """Returns the name that tables know `gpu` by. It has the SM count, so a MIG slice is tuned apart from its card."""
    return f"{gpu.name}, {gpu.sm_count} SMs"


@functools.cache
def load(path: Path) -> dict[str, Entry]:
    """Returns the table's entries for the current kernels by `Entry.key`, and warns about the others.

    Raises:
        ValueError: If the file is not a tuning table, or has a layout of another version.
    """
    current: dict[str, Entry] = {}
    others: list[Entry] = []
    for number, record in enumerate(_read_records(path), 1):
        try:
            entry = _parse_entry(record)
        except ValueError as error:
            logger.warning("%s: skipping entry %d: %s", path, number, error)
            continue
        if entry.revision == REVISIONS.get((entry.op, entry.kernel)):
            current[entry.key] = entry
        else:
            others.append(entry)
    # An old entry whose shape has been measured again needs no warning.
    _warn_about_other_kernels(path, [entry for entry in others if entry.key not in current])
    return current


def save(path: Path, entries: Iterable[Entry]) -> None:
    """Adds `entries` to the table at `path`, which need not exist.

    A new entry replaces one for the same GPU, kernel, revision and shape. All else stays, including what `load` skips.
    """
    new = {(entry.key, entry.revision): entry for entry in entries}

    def is_replaced(record: Any) -> bool:
        try:
            entry = _parse_entry(record)
        except ValueError:
            return False
        return (entry.key, entry.revision) in new

    records = _read_records(path) if path.exists() else []
    records = [record for record in records if not is_replaced(record)]
    records += [dataclasses.asdict(entry) for entry in new.values()]
    lines = ",\n".join(f" {json.dumps(record)}" for record in records)
    path.write_text(f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n')
    load.cache_clear()
    _configs_by_shape.cache_clear()


def look_up[Config](
    backend: Backend,
    op: str,
    kernel: str,
    shape: Any,
    config_type: type[Config],
    *,
    rejection_reason: Callable[[Config], str | None],
) -> Config | None:
    """Returns the tuned config for `shape` from the backend's own table, or else from the shipped one, or else None.

    Args:
        backend: Names the GPU and the user's table.
        op: The op's name in `REVISIONS`.
        kernel: "pallas" or "triton".
        shape: An instance of the op's shape dataclass.
        config_type: The op's config dataclass.
        rejection_reason: Says why the kernel cannot run a config on this shape, or returns None if it can.
    """
    if backend.gpu is None:
        return None
    gpu = gpu_name(backend.gpu)
    types: tuple[Any, Any] = (type(shape), config_type)
    paths = [SHIPPED] if backend.tuning_table is None else [Path(backend.tuning_table), SHIPPED]
    for path in paths:
        other_gpus = sorted({entry.gpu for entry in load(path).values()} - {gpu})
        if other_gpus and path != SHIPPED:
            _warn_once(f"{path}: skipping its entries for {other_gpus}, since this GPU is {gpu!r}")
        configs = _configs_by_shape(path, (gpu, op, kernel), types)
        if shape not in configs:
            continue
        reason = rejection_reason(configs[shape])
        if reason is None:
            return configs[shape]
        _warn_once(f"{path}: skipping {configs[shape]} for {shape}, which the {kernel} kernel cannot run: {reason}")
    return None


@functools.cache
def _configs_by_shape(path: Path, target: tuple[str, str, str], types: tuple[type, type]) -> dict[Any, Any]:
    """Returns a table's configs for `target`, which is a GPU, an op and a kernel, as that op's dataclasses."""
    shape_type, config_type = types
    configs = {}
    for entry in load(path).values():
        if (entry.gpu, entry.op, entry.kernel) != target:
            continue
        try:
            shape = _from_fields(shape_type, entry.shape, "its shape")
            configs[shape] = _from_fields(config_type, entry.config, "its config")
        except ValueError as error:
            logger.warning("%s: skipping the %s entry for %s: %s", path, entry.op, entry.shape, error)
    return configs


def _read_records(path: Path) -> list[Any]:
    """Returns the table's entries as the JSON values that they are stored as."""
    try:
        table = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a tuning table: {error}") from error
    if not isinstance(table, dict) or "version" not in table:
        raise ValueError(f"{path} is not a tuning table: it has no version")
    if table["version"] != VERSION:
        raise ValueError(f"{path} has version {table['version']!r}, and only version {VERSION} can be read")
    if not isinstance(table.get("entries"), list):
        raise ValueError(f"{path} is not a tuning table: it has no list of entries")
    return table["entries"]


def _parse_entry(record: Any) -> Entry:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    entry = _from_fields(Entry, {"revision": FIRST_REVISION} | record, "it")
    if record.get("revision", FIRST_REVISION) < FIRST_REVISION:
        raise ValueError(f"it has revision {record['revision']}, and the first is {FIRST_REVISION}")
    return entry


def _from_fields(cls: Any, values: dict[str, Any], subject: str) -> Any:
    """Builds the dataclass `cls` from exactly its fields: a default in place of one would not be what was measured."""
    types = {field.name: field.type for field in dataclasses.fields(cls)}
    unknown = sorted(values.keys() - types.keys())
    if unknown:
        raise ValueError(f"{subject} has unknown fields {unknown}")
    missing = sorted(types.keys() - values.keys())
    if missing:
        raise ValueError(f"{subject} lacks the fields {missing}")
    for name, expected in types.items():
        allowed: tuple[Any, ...] = (float, int) if expected is float else (expected,)  # JSON tools write 1.0 as 1
        if type(values[name]) not in allowed:
            raise ValueError(f"{subject} has {name} = {values[name]!r}, which is not of type {allowed[0].__name__}")
    return cls(**values)


def _warn_about_other_kernels(path: Path, entries: list[Entry]) -> None:
    """Warns once for each kernel and revision, since a table may have hundreds of entries for one."""
    kernels = [(entry.op, entry.kernel, entry.revision) for entry in entries]
    for op, kernel, revision in dict.fromkeys(kernels):
        if (op, kernel) in REVISIONS:
            reason = f"measured on revision {revision}, and the kernel is at revision {REVISIONS[op, kernel]}"
            reason += "; run bench.tune again"
        else:
            reason = "there is no such kernel"
        count = kernels.count((op, kernel, revision))
        logger.warning("%s: skipping %d of its entries, for the %r kernel of %r: %s", path, count, kernel, op, reason)


@functools.cache
def _warn_once(message: str) -> None:
    """Logs `message` the first time only, since every layer looks up the same shape."""
    logger.warning("%s", message)
