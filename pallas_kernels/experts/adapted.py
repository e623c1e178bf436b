"""The routed experts with LoRA adapters, and the backward pass of the routed experts with or without them.

Both keep wide results between their GEMMs, and XLA works on every row of a buffer, used or not. A buffer with room for
every choice would be mostly empty, since a device has only its share of the experts. So the buffers here hold a little
more than that share, and a loop makes as many passes as the routing needs: usually one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

from pallas_kernels import gemm
from pallas_kernels.backend import Backend
from pallas_kernels.derivatives import floats, vjp
from pallas_kernels.experts import reference
from pallas_kernels.experts.packing import Packing
from pallas_kernels.gemm.reference import swiglu

_HEADROOM = 1.25  # a pass has room for this many times the rows that are expected
_MIN_ROWS = 8192  # and for any decode step, which then has no loop
_MAX_ROWS = 32768  # which bounds the memory of a long sequence


class LowRank(NamedTuple):
    """One layer's adapters of one matrix of each expert. Expert g multiplies by its weight plus `b[g] @ a[g]`."""

    a: Float[Array, "G rank K"]
    b: Float[Array, "G N rank"]
    active: Bool[Array, "T rank"] | None = None  # the ranks that each token uses, if not all


class Weights(NamedTuple):
    """The weights that `routed_experts` is given."""

    w13: gemm.Weight
    w2: gemm.Weight
    lora13: LowRank | None
    lora2: LowRank | None

    def check(self) -> None:
        """Raises a `ValueError` unless the adapters fit their matrices."""
        for w, lora in ((self.w13, self.lora13), (self.w2, self.lora2)):
            _, groups, n, k = w.shape
            if lora is not None and (lora.a.shape, lora.b.shape[:-1]) != ((groups, lora.b.shape[-1], k), (groups, n)):
                raise ValueError(f"adapters of {lora.a.shape} and {lora.b.shape} do not fit matrices of {w.shape}")


def _by_row(values: Shaped[Array, "T k"], row_of_choice: Int[Array, "T k"], rows: int) -> Shaped[Array, " rows"]:
    """Takes a value of each choice to that choice's row. An unused row gets 0."""
    return jnp.zeros(rows, values.dtype).at[jnp.where(row_of_choice < 0, rows, row_of_choice)].set(values, mode="drop")


@dataclasses.dataclass(frozen=True)
class Experts:
    """The two passes of one call. The attributes are the arguments of `routed_experts`."""

    swiglu_limit: float
    fill: float
    backend: Backend

    def forward(
        self,
        x: Float[Array, "T D+extra"],
        choices: Float32[Array, "T fields k"],
        weights: Weights,
        layer: Array,
        _packing: Packing | None,
    ) -> Float[Array, "T D"]:
        """Computes `routed_experts`, from the unpacked choices."""

        def run_pass(choices: Array, earlier: Array | None) -> Array:
            rows, row_of_choice, sizes = self._dispatch(x, choices, weights)
            gains = jnp.ones((len(rows), 1))
            outputs = self._apply(
                rows, gains, weights, layer=layer, layout=(row_of_choice, sizes), fill=self._fill(choices)
            )
            return self._combine(outputs, row_of_choice, choices, earlier)

        return self._in_passes(run_pass, choices, jnp.zeros((len(x), weights.w2.shape[2]), x.dtype))

    def backward(
        self, d_out: Array, _: Array, x: Array, choices: Array, weights: Weights, layer: Array, _packing: Packing | None
    ) -> tuple[Array, Array, Weights, None, None]:
        """Is a `Backward` for `forward`. Dispatch and combine are each other's transposes."""

        def run_pass(choices: Array, earlier: tuple[Array, Array, Weights] | None) -> tuple[Array, Array, Weights]:
            rows, row_of_choice, sizes = self._dispatch(x, choices, weights)
            d_outputs, _, _ = self._dispatch(d_out, choices, weights)
            gains = _by_row(choices[:, 1], row_of_choice, len(rows))[:, None]
            # With the router's weights applied before `w2`, their gradient does not need the outputs to be recomputed.
            apply = functools.partial(self._apply, layer=layer, layout=(row_of_choice, sizes), fill=self._fill(choices))
            d_rows, d_gains, d_weights = vjp(apply, (rows, gains, weights), d_outputs)
            d_x = self._combine(d_rows, row_of_choice, jnp.ones_like(choices), earlier and earlier[0])
            d_router = jnp.where(row_of_choice >= 0, d_gains[row_of_choice, 0], 0)
            if earlier is not None:
                d_router, d_weights = jax.tree.map(jnp.add, (d_router, d_weights), earlier[1:])
            return d_x, d_router, d_weights

        zeros = jax.tree.map(jnp.zeros_like, (d_out, choices[:, 1], floats(weights)))
        d_x, d_router, d_weights = self._in_passes(run_pass, choices, zeros)
        d_x = jnp.pad(d_x, ((0, 0), (0, x.shape[1] - d_x.shape[1])))
        return d_x, jnp.zeros_like(choices).at[:, 1].set(d_router), d_weights, None, None

    def _apply(
        self,
        rows: Array,
        gains: Float32[Array, "R 1"],
        weights: Weights,
        *,
        layer: Array,
        layout: tuple[Array, Array],
        fill: float,
    ) -> Float[Array, "R D"]:
        """Applies each row's expert, and multiplies by `gains`. `layout` has the choices' rows and groups' sizes."""
        row_of_choice, sizes = layout
        matmul = functools.partial(gemm.grouped_matmul, group_sizes=sizes, fill=fill, backend=self.backend)

        def factors(x: Array, lora: LowRank | None) -> tuple[Float[Array, "R rank"], gemm.Weight] | None:
            """Returns what an adapter adds to the product of `x`, as the operands of one more GEMM."""
            if lora is None:
                return None
            a, b = (gemm.pack("dense", factor[None].astype(x.dtype)) for factor in (lora.a, lora.b))
            low = matmul(x, a, 0)
            if lora.active is not None:
                tokens = jnp.indices(row_of_choice.shape)[0]
                low = jnp.where(lora.active[_by_row(tokens, row_of_choice, len(x))], low, 0)
            return low, b

        y = matmul(rows, weights.w13, layer, out_dtype=jnp.float32)
        update = factors(rows, weights.lora13)
        if self.backend.name == "xla":
            gate, up = jnp.split(y if update is None else y + matmul(*update, 0), 2, axis=-1)
            hidden = (swiglu(gate, up, self.swiglu_limit) * gains).astype(rows.dtype)
            y = matmul(hidden, weights.w2, layer)
            update = factors(hidden, weights.lora2)
            return y if update is None else y + matmul(*update, 0)

        from pallas_kernels.experts.triton_adapted import finish

        options: dict[str, Any] = {"dtype": rows.dtype, "backend": self.backend}
        hidden = finish(y, update, gains, sizes, swiglu_limit=self.swiglu_limit, **options)
        y = matmul(hidden, weights.w2, layer)
        update = factors(hidden, weights.lora2)
        return y if update is None else finish(y, update, gains, sizes, swiglu_limit=None, **options)

    def _in_passes[Result](self, run_pass: Callable[[Array, Any], Result], choices: Array, zeros: Result) -> Result:
        """Calls `run_pass` with the choices of each pass and the result so far. A lone pass gets None for that."""
        tokens, _, k = choices.shape
        capacity = self._capacity(choices)
        if capacity == tokens * k:
            return run_pass(choices, None)
        # A token belongs to the pass in whose share its first row falls, so its other rows can lie past that share.
        counts = jnp.sum(choices[:, 0] >= 0, axis=1)
        pass_of_token = (jnp.cumsum(counts) - counts) // (capacity - k + 1)

        def next_pass(number: Array, earlier: Result) -> Result:
            return run_pass(jnp.where((pass_of_token == number)[:, None, None], choices, -1), earlier)

        # The first token's pass is 0. XLA would keep a constant 0's buffers alive through all layers, and copy them.
        zeros = jax.tree.map(lambda like: jnp.full_like(like, pass_of_token[0]), zeros)
        return lax.fori_loop(0, pass_of_token[-1] + 1, next_pass, zeros)

    def _capacity(self, choices: Array) -> int:
        """Returns the rows of a pass. The reference makes only one, since JAX cannot differentiate the loop."""
        all_rows = choices[:, 0].size
        if self.backend.name == "xla":
            return all_rows
        return min(max(math.ceil(_HEADROOM * self.fill * all_rows), _MIN_ROWS), _MAX_ROWS, all_rows)

    def _fill(self, choices: Array) -> float:
        return min(self.fill * choices[:, 0].size / self._capacity(choices), 1.0)

    def _dispatch(self, x: Array, choices: Array, weights: Weights) -> tuple[Array, Array, Array]:
        _, groups, width, _ = weights.w2.shape
        shape = (self._capacity(choices), width)
        if self.backend.name == "xla":
            return reference.dispatch(x, choices, groups, shape=shape)
        from pallas_kernels.experts import triton

        return triton.dispatch(x, choices, groups, shape=shape, gpu=self.backend.require_gpu())

    def _combine(self, rows: Array, row_of_choice: Array, choices: Array, earlier: Array | None) -> Array:
        if self.backend.name == "xla":
            return reference.combine(rows, row_of_choice, choices, earlier)
        from pallas_kernels.experts import triton

        return triton.combine(rows, row_of_choice, choices, earlier, gpu=self.backend.require_gpu())
