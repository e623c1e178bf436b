"""Which implementation of an op runs, and on what GPU."""

import dataclasses
import functools
import importlib.util
import logging
from typing import Literal

import jax

logger = logging.getLogger(__name__)

type Implementation = Literal["pallas", "triton", "xla"]

# Bytes of shared memory that one block may use, by compute capability.
_SHARED_MEMORY = {80: 163 * 1024, 87: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024, 103: 227 * 1024}
_SMALLEST_SHARED_MEMORY = 99 * 1024


@dataclasses.dataclass(frozen=True)
class Gpu:
    """What a kernel's plan depends on."""

    name: str
    compute_capability: int
    sm_count: int

    @property
    def shared_memory(self) -> int:
        return _SHARED_MEMORY.get(self.compute_capability, _SMALLEST_SHARED_MEMORY)


H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132)
RTX_PRO_6000 = Gpu("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 188)


@dataclasses.dataclass(frozen=True)
class Backend:
    """A resolved choice of kernels. `Backend("pallas", H100)` also lowers on a machine without a GPU."""

    name: Implementation = "xla"
    gpu: Gpu | None = None
    strict: bool = True  # a shape that the kernels cannot run raises, rather than running on XLA
    tuning_table: str | None = None  # a file from `bench.tune`, whose configs come before the shipped ones

    def pick(self, op: str, **obstacles: str | None) -> Implementation:
        """The implementation of `op` to run.

        Each keyword names a kernel that the op has, with the reason why it cannot run these shapes, or None if it can.
        The Pallas backend uses the Triton kernel of an op that has no other.
        """
        if self.name == "xla":
            return "xla"
        order: tuple[Implementation, ...] = ("pallas", "triton") if self.name == "pallas" else ("triton",)
        reasons: list[str] = []
        for name in order:
            if name not in obstacles:
                continue
            if obstacles[name] is None:
                if reasons:
                    _warn_once(f"{op} runs on Triton ({'; '.join(reasons)})")
                return name
            if self.strict:
                raise ValueError(f"{op} cannot run on the {self.name} backend: {obstacles[name]}")
            reasons.append(f"{name}: {obstacles[name]}")
        _warn_once(f"{op} runs on XLA ({'; '.join(reasons)})")
        return "xla"


@functools.cache
def _warn_once(message: str) -> None:
    """Every layer and size of step would repeat it."""
    logger.warning("%s", message)


def resolve(backend: "str | Backend" = "auto", device: jax.Device | None = None) -> Backend:
    """Turns `auto`, `pallas`, `triton` or `xla` into a `Backend` for `device`, by default the first."""
    if isinstance(backend, Backend):
        return backend
    if backend not in ("auto", "pallas", "triton", "xla"):
        raise ValueError(f"backend must be auto, pallas, triton or xla, not {backend!r}")
    device = device or jax.local_devices()[0]
    if backend == "xla" or (backend == "auto" and device.platform != "gpu"):
        return Backend()
    if device.platform != "gpu":
        raise ValueError(f"the {backend} backend needs an NVIDIA GPU, and JAX's device is a {device.platform}")
    gpu = Gpu(device.device_kind, int(device.compute_capability.replace(".", "")), device.core_count)
    if backend == "pallas" and gpu.compute_capability != 90:
        raise ValueError(f"the pallas backend needs a Hopper GPU, not {gpu.name}: use the triton backend")
    if importlib.util.find_spec("jax_triton") is None:
        raise ImportError("the GPU kernels need jax-triton: install the cuda12 or cuda13 extra, or use the xla backend")
    on_pallas = backend != "triton" and gpu.compute_capability == 90
    return Backend("pallas" if on_pallas else "triton", gpu, strict=backend != "auto")
