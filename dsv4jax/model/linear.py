"""The modules that hold matrices, which may be dense or packed as FP8 or FP4."""

import functools

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from dsv4jax.model.context import ModelContext
from pallas_kernels import gemm
from pallas_kernels.experts import LowRank
from pallas_kernels.gemm import fp8
from pallas_kernels.pools import Layer


class Fixed(nnx.Variable):
    """A weight that no gradient step can change: packed codes, or a table of ids."""


class Matrices(nnx.Module):
    """A stack of matrices, with the layers on its first axis. Only dense ones are trainable."""

    def __init__(self, setup: ModelContext, weight: gemm.Weight):
        self.setup = setup
        self.weight = nnx.Param(weight) if weight.format == "dense" else Fixed(weight)

    @property
    def stack(self) -> gemm.Weight:
        """The matrices as the kernels take them. This leaves out any LoRA adapter."""
        return self.weight.get_value()

    def fp8_block(self, tokens: int) -> int | None:
        """Returns the blocks in which a step of this many tokens rounds the inputs to FP8, or None if it does not."""
        setup = self.setup
        is_exact = setup.experts_fold or self.stack.format != "mxfp4" or setup.backend.name == "xla"
        if setup.activations == "fp8" and is_exact and fp8.rounds(self.stack, tokens, setup.backend):
            return setup.config.architecture.fp8_block
        return None


class ExpertMatrices(Matrices):
    """One matrix of every routed expert. The grouped GEMMs read `stack` and `low_rank` themselves."""

    def low_rank(self, layer: Layer) -> LowRank | None:
        """Returns one layer's adapters, if the experts have any."""
        return None


class Linear(Matrices):
    """A linear map without a bias, for each layer."""

    def fp8_block(self, tokens: int) -> int | None:
        reads_heads = len(self.stack.shape) == 4  # only `wo_a` has groups
        return None if reads_heads and not self.setup.config.architecture.rounds_heads else super().fp8_block(tokens)

    def for_tokens(self, tokens: Int32[Array, "rows"]) -> "Linear":
        """Returns the map for inputs whose rows belong to these tokens of the step, whose adapters may differ."""
        return self

    def __call__(
        self,
        x: Float[Array, "tokens *groups inputs"],
        layer: Layer,
        *,
        swiglu_limit: float | None = None,
        dtype: DTypeLike | None = None,
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> Float[Array, "tokens *groups outputs"]:
        """Multiplies `x` by one layer's matrix, or each group of `x` by that group's.

        Args:
            x: The inputs.
            layer: The index into the stack.
            swiglu_limit: If given, the two halves of the result pass through SwiGLU with this clamp.
            dtype: The type of the result. By default it is that of `x`.
            quantized: What `fp8.quantize` would make of `x`, if the kernel that made `x` has done that too.
        """
        block = self.fp8_block(len(x))
        matmul = gemm.matmul if block is None else functools.partial(fp8.matmul, block=block, quantized=quantized)
        return matmul(x, self.stack, layer, swiglu_limit=swiglu_limit, out_dtype=dtype, backend=self.setup.backend)
