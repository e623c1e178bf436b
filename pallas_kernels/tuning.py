"""Tables of measured kernel configs, which come before each op's planner. `python -m bench.tune` writes them."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pallas_kernels.backend import Backend, Gpu

VERSION = 1  # raised whenever a kernel changes enough to make earlier measurements misleading
SHIPPED = Path(__file__).with_name("tuning.json")
MAX_RELATIVE_ERROR = 6.7e-3  # of a kernel against its float32 reference


@dataclasses.dataclass(frozen=True)
class Entry:
    """The fastest config of one op's kernel for one exact shape on one kind of GPU."""

    gpu: str
    op: str
    kernel: str
    shape: dict[str, Any]
    config: dict[str, Any]
    us: float

    @property
    def key(self) -> str:
        return _key(self.gpu, self.op, self.kernel, self.shape)


def gpu_name(gpu: Gpu) -> str:
    return f"{gpu.name}, {gpu.sm_count} SMs"  # a partition of a card is tuned apart from the whole


def _key(gpu: str, op: str, kernel: str, shape: dict[str, Any]) -> str:
    return json.dumps([gpu, op, kernel, shape], sort_keys=True)


@functools.cache
def load(path: Path) -> dict[str, Entry]:
    try:
        table = json.loads(path.read_text())
        if table["version"] != VERSION:
            raise ValueError(f"{path} has version {table['version']!r}, not {VERSION}: run bench.tune again")
        entries = [Entry(**entry) for entry in table["entries"]]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a tuning table: {error!r}") from error
    return {entry.key: entry for entry in entries}


def save(path: Path, entries: Iterable[Entry]) -> None:
    """Adds `entries` to the table at `path`, in place of any for the same GPU, kernel and shape."""
    table = (load(path) if path.exists() else {}) | {entry.key: entry for entry in entries}
    lines = ",\n".join(f" {json.dumps(dataclasses.asdict(entry))}" for entry in table.values())
    path.write_text(f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n')
    load.cache_clear()


def look_up[Config](backend: Backend, op: str, kernel: str, shape: Any, config_type: type[Config]) -> Config | None:
    """The config for `shape`, a dataclass, from the backend's own table or else the shipped one."""
    if backend.gpu is None:
        return None
    key = _key(gpu_name(backend.gpu), op, kernel, dataclasses.asdict(shape))
    for path in (backend.tuning_table, SHIPPED):
        if path is not None and (entry := load(Path(path)).get(key)):
            return config_type(**entry.config)
    return None
