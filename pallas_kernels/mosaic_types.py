"""The types of the refs that the Hopper kernels pass to their inline PTX."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]

# JAX 0.12 assumes that an inline routine writes to its refs, and refuses that for a kernel's inputs.
READ_ONLY = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()
