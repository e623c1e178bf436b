"""The rates of each kind of GPU, and the constants of the cost model that are fitted to measured steps."""

import dataclasses
from typing import NamedTuple


class Calibration(NamedTuple):
    """The constants of the model that are fitted to measured steps."""

    launch_s: float  # the fixed cost of one kernel
    flops_share: float  # the share of a GPU's GEMM rate that the step's kernels reach
    indexer_flops_share: float  # the same for the indexer, whose time also covers selecting the top entries


# `python -m bench.fit` writes this line, from the H100's steps in bench/results/step.json.
H100_CALIBRATION = Calibration(launch_s=1.48e-06, flops_share=0.904, indexer_flops_share=0.375)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A GPU's memory, and the rates that a kernel can reach on it."""

    name: str
    memory_bytes: float
    bytes_per_second: float  # of a copy within the GPU's memory
    flops: float  # of a large bf16 GEMM
    link_bytes_per_second: float  # out of one GPU, in an all-to-all of eight
    collective_s: float = 12e-6  # the time of a collective that carries almost nothing


# The H100's copy and GEMM rates are measured, and the other GPUs' are data sheet figures, discounted alike. NVLink's
# rate is that of XLA's table for eight H100s, doubled for the B200. PCIe's rate and latency are published measurements.
GPUS = {
    hardware.name: hardware
    for hardware in (
        Hardware("H100", memory_bytes=85.0e9, bytes_per_second=3.0e12, flops=800e12, link_bytes_per_second=330e9),
        Hardware("H200", memory_bytes=150.1e9, bytes_per_second=4.3e12, flops=800e12, link_bytes_per_second=330e9),
        Hardware("B200", memory_bytes=191.5e9, bytes_per_second=6.9e12, flops=1800e12, link_bytes_per_second=660e9),
        Hardware(
            "RTX PRO 6000",
            memory_bytes=102e9,
            bytes_per_second=1.43e12,
            flops=400e12,
            link_bytes_per_second=22e9,
            collective_s=24e-6,
        ),
    )
}


def find_hardware(device_kind: str) -> Hardware | None:
    """Returns the entry of `GPUS` for a JAX device's `device_kind`, or None if it has none."""
    return next((hardware for name, hardware in GPUS.items() if name in device_kind), None)
