"""Which device holds which experts, and the file format that records it."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float, Int

VERSION = 1
# The logical-to-physical table has this many entries for each expert, which 1, 2, 3, 4, 6 or 8 replicas share evenly.
MAX_REPLICAS = 24


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """The expert in each expert slot of each device. An expert with several replicas shares its tokens among them.

    Attributes:
        experts: The id of the expert in each slot, or -1 for an empty slot. Every device has the same number of slots.
        counts: The tokens for each expert that the placement was planned for, if it was planned.
    """

    experts: Int[np.ndarray, "layers devices expert_slots"]
    counts: Int[np.ndarray, "layers experts"] | None = None

    def __post_init__(self) -> None:
        ids = self.experts
        if ids.ndim != 3 or not ids.size or ids.dtype.kind != "i":
            raise ValueError(f"experts must be integers [layers, devices, slots], not {ids.dtype}{list(ids.shape)}")
        if ids.min() < -1 or not 0 <= ids.max() < ids[0].size:
            raise ValueError(f"expert ids must run from -1 to under {ids[0].size}, not {ids.min()} to {ids.max()}")

        replicas = self.copies
        wrong = np.argwhere((replicas < 1) | (replicas > MAX_REPLICAS))
        if len(wrong):
            layer, expert = wrong[0]
            raise ValueError(
                f"expert {expert} of layer {layer} has {replicas[layer, expert]} slots, and needs 1 to {MAX_REPLICAS}"
            )

        counts = self.counts
        if counts is not None and (counts.shape != replicas.shape or counts.dtype.kind != "i" or counts.min() < 0):
            raise ValueError(f"counts must be {list(replicas.shape)} integers from 0, not {list(counts.shape)}")

    @classmethod
    def in_order(cls, layers: int, experts: int, devices: int) -> Self:
        """Returns the default placement, in which each device holds a consecutive range of experts."""
        return cls(np.tile(np.arange(experts).reshape(devices, -1), (layers, 1, 1)))

    @classmethod
    def from_routes(cls, routes: Int[np.ndarray, "layers experts replicas"], devices: int, expert_slots: int) -> Self:
        """Recovers a placement from its logical-to-physical table, which `routes` returns."""
        layers, experts, _ = routes.shape
        ids = np.full((layers, devices * expert_slots), -1)
        ids[np.arange(layers)[:, None, None], routes] = np.arange(experts)[:, None]
        return cls(ids.reshape(layers, devices, expert_slots))

    @property
    def copies(self) -> Int[np.ndarray, "layers experts"]:
        """The number of replicas of each expert."""
        experts = self.experts.max() + 1
        return np.stack([np.bincount(layer[layer >= 0], minlength=experts) for layer in self.experts])

    def widened(self, expert_slots: int) -> Self:
        """Returns this placement with empty slots added, if a device has fewer than `expert_slots`."""
        extra = max(expert_slots - self.experts.shape[2], 0)
        return type(self)(np.pad(self.experts, ((0, 0), (0, 0), (0, extra)), constant_values=-1), self.counts)

    def check_fits(self, layers: int, experts: int, devices: int) -> None:
        """Raises a `ValueError` unless the placement is for a model and a mesh of these sizes."""
        own = (*self.copies.shape, self.experts.shape[1])
        if own != (layers, experts, devices):
            raise ValueError(f"the placement is for (layers, experts, devices) {own}, not {(layers, experts, devices)}")

    def routes(self) -> Int[np.ndarray, "layers experts replicas"]:
        """Returns the logical-to-physical table, which lists each expert's slots in turn until it has `MAX_REPLICAS`.

        Slots are counted over all devices.
        """
        ids = self.experts.reshape(len(self.experts), -1)
        slots_by_expert = np.argsort(np.where(ids < 0, ids.shape[1], ids), stable=True)
        replicas = self.copies[..., None]
        first_replica = replicas.cumsum(1) - replicas
        chosen = first_replica + np.arange(MAX_REPLICAS) % replicas
        return np.take_along_axis(slots_by_expert[..., None], chosen, 1).astype(np.int32)

    def spread(self, counts: Float[np.ndarray, "layers experts"]) -> Float[np.ndarray, "layers devices expert_slots"]:
        """Returns how many tokens each slot receives, given how many each expert does."""
        layers = np.arange(len(self.experts))[:, None, None]
        per_replica = counts / self.copies
        return np.where(self.experts < 0, 0, per_replica[layers, self.experts])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the placement as JSON. A reader finds the old file or the new one, even if the write fails.

        Raises:
            OSError: The file cannot be written. The error names `path`.
        """
        counts = None if self.counts is None else self.counts.tolist()
        text = json.dumps({"version": VERSION, "experts": self.experts.tolist(), "counts": counts})
        partial = Path(f"{path}.partial")
        try:
            partial.write_text(text + "\n")
            partial.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file that `save` wrote.

        Raises:
            ValueError: The file is not a placement of a version that this release reads.
        """
        try:
            raw = json.loads(Path(path).read_bytes())
            if not isinstance(raw, dict) or not {"version", "experts"} <= raw.keys():
                raise ValueError("it must be a JSON object with a version and experts")
            if raw["version"] != VERSION:
                raise ValueError(f"it has version {raw['version']!r}, and this dsv4jax reads version {VERSION}")
            counts = None if raw.get("counts") is None else np.array(raw["counts"])
            return cls(np.array(raw["experts"]), counts)
        except ValueError as error:
            raise ValueError(f"{path} is not a usable placement: {error}") from None
