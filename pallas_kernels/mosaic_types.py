"""How the Hopper kernels pass refs and scalars to their inline PTX."""

from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]

# JAX 0.12 assumes that an inline routine writes to its refs, and refuses that for a kernel's inputs.
READ_ONLY = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()


def operand(value: Any) -> ir.Value:
    """Returns a scalar's register, or the address of a ref's first element."""
    if isinstance(value, mgpu.FragmentedArray):
        return value.registers.item()
    width = 32 if mgpu.utils.is_smem_ref(value) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(width), mgpu.utils.memref_ptr(value))
