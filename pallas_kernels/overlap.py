"""Programmatic dependent launch (PDL), by which a Hopper kernel starts while the kernels before it still run.

A kernel that has started early loads its code and sets up its barriers. It then waits until those before it have ended,
and only after that does it touch global memory. The wait is the hardware's own, and a kernel starts only once every
block of those before it is running. So nothing spins, and no kernel can keep the one that it waits for off the GPU.

Weights are not fetched before the wait. A small kernel that runs meanwhile would queue behind them for its own loads,
and lose more than the GEMM gains.
"""

import contextlib
import functools
from collections.abc import Iterator

import jax
from jax.extend import xla
from jaxlib import _hlo  # type: ignore[attr-defined]

SUPPORTED = jax.__version_info__ >= (0, 12)  # the CUDA graphs of an older JAX drop the dependency's kind

_ENABLED = jax.make_user_context(False)


@contextlib.contextmanager
def dependent_launch() -> Iterator[None]:
    """Makes the kernels that are traced in this context start early. It needs JAX's CUDA plugin, and a Hopper GPU."""
    _register_pass()
    with _ENABLED(True):
        yield


def is_enabled() -> bool:
    """Returns whether the caller is being traced within `dependent_launch`."""
    return _ENABLED.value


@functools.cache
def _register_pass() -> None:
    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(_keep_loads_behind_waits, name=__name__, stage=stage, platforms="cuda")


def _keep_loads_behind_waits(serialized: bytes) -> bytes | None:
    """Tells XLA that the operands of its fusions may change while those run.

    Its fusions start early too. Their loads would count as loads of constants, and could move above the wait.
    """
    if b"mosaic_gpu" not in serialized:
        return None
    module = _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    for computation in module.make_nonfusion_computations():
        for instruction in computation.instructions():
            if instruction.opcode == _hlo.HloOpcode.kFusion:
                operands = ",".join(map(str, range(len(instruction.operands()))))
                instruction.set_frontend_attribute("xla.no_invariant_operands", operands)
    return module.as_serialized_hlo_module_proto()
