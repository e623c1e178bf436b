"""A deployment's measured decode step, and the JSON that keeps it. An alias is a field's key in that JSON."""

import dataclasses
import itertools
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field, PositiveInt

from dsv4jax import cost
from dsv4jax.config import Config
from pallas_kernels.gemm import Format

VERSION = 1
PARTS = (*cost.PARTS, "idle")

type _Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclasses.dataclass(frozen=True)
class AttentionFit:
    """How the attention kernel's config fills the GPU, in a layer with an indexer. It is modelled, and not timed."""

    splits: int
    blocks_per_sm: int
    warps_per_sm: int
    wave_fill: float
    # The modelled time of this config over that of the config which the call would get without `--tuning_table`.
    # It is at least 1, and exactly 1 without that flag.
    over_default: Annotated[float, Field(alias="over_best", ge=1)]


@dataclasses.dataclass(frozen=True)
class Point:
    """The decode step at one batch size."""

    batch: PositiveInt  # requests on all devices
    step_ms: _Amount
    parts_ms: dict[str, _Amount]  # by the names in `PARTS`; they add up to the step
    experts_touched: _Amount  # of one device, in the average layer
    attention: AttentionFit | None  # None on the XLA backend


@dataclasses.dataclass(frozen=True)
class Profile:
    """All that a verdict needs, so that it can be judged again without the devices."""

    model: str
    config: dict[str, Any]  # as in config.json
    weight_format: Format
    device_kind: str
    backend: str
    devices: PositiveInt
    one_rank: bool  # only one of the devices ran, with no exchange
    context: PositiveInt  # the tokens of each request
    cache_tokens: PositiveInt  # in the KV cache, over all DP ranks
    points: list[Point]  # from the smallest batch to the largest
    placement: list[list[list[int]]]  # as `Placement.experts`
    counts: list[list[int]]  # tokens, by layer and expert
    counts_from_traffic: bool  # or else from the synthetic requests
    tp_size: Annotated[PositiveInt, Field(alias="tensor")] = 1
    version: int = VERSION

    def __post_init__(self) -> None:
        batches = [point.batch for point in self.points]
        if len(batches) < 2 or any(smaller >= larger for smaller, larger in itertools.pairwise(batches)):
            raise ValueError(f"the points must have two or more rising batch sizes, not {batches}")
        for point in self.points:
            if point.parts_ms.keys() != set(PARTS) or not any(point.parts_ms.values()):
                raise ValueError(f"each point must have the times of {', '.join(PARTS)}, not {point.parts_ms}")

    @classmethod
    def from_json(cls, raw: Any) -> Self:
        """Reads what `to_json` returned, in this release or an earlier one. Raises `ValueError` for anything else."""
        if not isinstance(raw, dict) or "version" not in raw:
            raise ValueError("not a profile: it must be a JSON object with a version")
        if raw["version"] != VERSION:
            raise ValueError(f"the profile has version {raw['version']!r}, and this dsv4jax reads {VERSION}")
        try:
            return pydantic.TypeAdapter(cls).validate_python(raw)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise ValueError(
                f"not a profile: {'.'.join(map(str, ('profile', *first['loc'])))}: {first['msg']}"
            ) from None

    def to_json(self) -> dict[str, Any]:
        """Returns the profile in version 1 of its format."""
        return pydantic.TypeAdapter(type(self)).dump_python(self, mode="json", by_alias=True)

    def cost_model(self) -> cost.CostModel | None:
        """Returns the deployment's cost model, or None on a device whose rates are not known."""
        hardware = cost.find_hardware(self.device_kind)
        if hardware is None:
            return None
        return cost.CostModel(
            config=Config.from_json(self.config),
            hardware=hardware,
            devices=self.devices,
            weight_format=self.weight_format,
            exchanges=not self.one_rank,
            tp_size=self.tp_size,
        )
