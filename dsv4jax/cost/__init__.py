"""An analytic cost model of one step on one device: its roofline bound, and a prediction of its time.

`work` counts the bytes, FLOPs and kernel launches of each part of the step from the config alone. `hardware` holds the
GPUs' rates and the fitted constants, and `model` turns the two into times. The planner, the diagnosis, the benchmarks'
roofline bounds and the scheduler's choices all use it. docs/guides/planning.md says which of its figures are measured,
fitted or assumed.
"""

from dsv4jax.cost.hardware import GPUS, H100_CALIBRATION, Calibration, Hardware, find_hardware
from dsv4jax.cost.model import PARTS, CostModel, Load, Step
from dsv4jax.cost.work import BYTES_PER_WEIGHT, Work

__all__ = [
    "BYTES_PER_WEIGHT",
    "GPUS",
    "H100_CALIBRATION",
    "PARTS",
    "Calibration",
    "CostModel",
    "Hardware",
    "Load",
    "Step",
    "Work",
    "find_hardware",
]
