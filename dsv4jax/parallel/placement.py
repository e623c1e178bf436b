"""Which device holds which experts, and the file that keeps that."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float, Int

VERSION = 1
MAX_REPLICAS = 24  # an expert's tokens are dealt over this many routes, which 1, 2, 3, 4, 6 or 8 copies share evenly


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """Each device has the same number of places. An expert may fill several, which then share its tokens."""

    experts: Int[np.ndarray, "layers devices places"]  # -1 leaves a place empty
    counts: Int[np.ndarray, "layers experts"] | None = None  # of the tokens that it was planned for

    def __post_init__(self) -> None:
        ids, counts = self.experts, self.counts
        if ids.ndim != 3 or not ids.size or ids.dtype.kind != "i":
            raise ValueError(f"experts must be integers [layers, devices, places], not {ids.dtype}{list(ids.shape)}")
        if ids.min() < -1 or not 0 <= ids.max() < ids[0].size:
            raise ValueError(f"expert ids must run from -1 to under {ids[0].size}, not {ids.min()} to {ids.max()}")
        for layer, expert in np.argwhere((self.copies < 1) | (self.copies > MAX_REPLICAS))[:1]:
            copies = self.copies[layer, expert]
            raise ValueError(f"expert {expert} of layer {layer} has {copies} places, and needs 1 to {MAX_REPLICAS}")
        if counts is not None and (counts.shape != self.copies.shape or counts.dtype.kind != "i" or counts.min() < 0):
            raise ValueError(f"counts must be {list(self.copies.shape)} integers from 0, not {list(counts.shape)}")

    @classmethod
    def in_order(cls, layers: int, experts: int, devices: int) -> Self:
        return cls(np.tile(np.arange(experts).reshape(devices, -1), (layers, 1, 1)))

    @classmethod
    def from_routes(cls, routes: Int[np.ndarray, "layers experts routes"], devices: int, places: int) -> Self:
        layers, experts, _ = routes.shape
        ids = np.full((layers, devices * places), -1)
        ids[np.arange(layers)[:, None, None], routes] = np.arange(experts)[:, None]
        return cls(ids.reshape(layers, devices, places))

    @property
    def copies(self) -> Int[np.ndarray, "layers experts"]:
        return np.stack([np.bincount(row[row >= 0], minlength=self.experts.max() + 1) for row in self.experts])

    def widened(self, places: int) -> Self:
        """With empty places added, if a device has fewer than `places`."""
        extra = max(places - self.experts.shape[2], 0)
        return type(self)(np.pad(self.experts, ((0, 0), (0, 0), (0, extra)), constant_values=-1), self.counts)

    def check_fits(self, layers: int, experts: int, devices: int) -> None:
        if (own := (*self.copies.shape, self.experts.shape[1])) != (layers, experts, devices):
            raise ValueError(f"the placement is for (layers, experts, devices) {own}, not {(layers, experts, devices)}")

    def routes(self) -> Int[np.ndarray, "layers experts routes"]:
        """The place, counted over all devices, to which each route of each expert leads."""
        ids, copies = self.experts.reshape(len(self.experts), -1), self.copies[..., None]
        by_expert = np.argsort(np.where(ids < 0, ids.shape[1], ids), stable=True)
        chosen = copies.cumsum(1) - copies + np.arange(MAX_REPLICAS) % copies
        return np.take_along_axis(by_expert[..., None], chosen, 1).astype(np.int32)

    def spread(self, counts: Float[np.ndarray, "layers experts"]) -> Float[np.ndarray, "layers devices places"]:
        """The tokens that each place takes, of `counts` for each expert."""
        each = (counts / self.copies)[np.arange(len(self.experts))[:, None, None], self.experts]
        return np.where(self.experts < 0, 0, each)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file in one move, so that a reader never finds half of it."""
        counts = None if self.counts is None else self.counts.tolist()
        partial = Path(f"{path}.partial")
        partial.write_text(json.dumps({"version": VERSION, "experts": self.experts.tolist(), "counts": counts}) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            raw = json.loads(Path(path).read_bytes())
            if not isinstance(raw, dict) or not {"version", "experts"} <= raw.keys():
                raise ValueError("it must be a JSON object with a version and experts")
            if raw["version"] != VERSION:
                raise ValueError(f"it has version {raw['version']!r}, and this dsv4jax reads version {VERSION}")
            return cls(np.array(raw["experts"]), None if raw.get("counts") is None else np.array(raw["counts"]))
        except ValueError as error:
            raise ValueError(f"{path} is not a usable placement: {error}") from None
