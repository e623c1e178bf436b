"""The KV cache's storage: pools of attention's latent vectors, and pools of the indexer's keys.

A pool is a flat array of rows for each layer. Ops address it by row index, with -1 for no row, and know nothing of
pages or requests. A pool is immutable: `write` returns a new one, which XLA updates in place if the old one is donated.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, UInt8

from pallas_kernels import quantizers
from pallas_kernels.backend import Gpu

__all__ = ["IndexPool", "LatentPool", "Layer", "Pool"]

type Layer = int | Int32[Array, ""]


def _nonnegative(rows: Array, size: int) -> Array:
    """Sends -1 past the end, where a scatter drops it; left alone it would wrap to the last row."""
    return jnp.where(rows < 0, size, rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Rows of the KV cache, in one of three forms.

    A packed pool holds quantised bytes and their scales, and is what the GPU kernels read and write. A pool that is
    `quantized` but not packed holds floats that are rounded in the same way, and passes gradients straight through.
    Any other pool holds plain floats.
    """

    MAX_WIDTH: ClassVar[int] = 1024  # the widest row that the fused kernels take

    data: Array  # [layers, rows, width]
    scales: UInt8[Array, "layers rows blocks"] | None = None  # set when `data` is packed into bytes
    quantized: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def packed(self) -> bool:
        return self.scales is not None

    def encode(self, x: Float[Array, "*n width"]) -> tuple[UInt8[Array, "*n bytes"], UInt8[Array, "*n blocks"]]:
        """Quantises vectors into packed rows and their scales."""
        raise NotImplementedError

    def decode(self, data: UInt8[Array, "*n bytes"], scales: UInt8[Array, "*n blocks"]) -> Float[Array, "*n width"]:
        """Expands packed rows to float32."""
        raise NotImplementedError

    def round(self, x: Float[Array, "*n width"]) -> Float[Array, "*n width"]:
        """Returns the values that `x` would read back as, with the gradient of `x`."""
        if not self.quantized:
            return x
        return quantizers.straight_through(x, self.decode(*self.encode(lax.stop_gradient(x))))

    def unsupported_reason(self, dtype: DTypeLike, width: int, gpu: Gpu | None) -> str | None:
        """Says why the fused kernels cannot use this pool with activations of `dtype` and `width`, if they cannot."""
        if not self.packed or dtype != jnp.bfloat16:
            return f"it needs bfloat16 and the quantised cache, not {dtype} and a pool of {self.data.dtype}"
        if not 64 <= width <= self.MAX_WIDTH or width & (width - 1):
            return f"the width must be a power of two from 64 to {self.MAX_WIDTH}, not {width}"
        if gpu is not None and gpu.compute_capability < 89:
            return f"it needs the FP8 casts of sm89, and this is sm{gpu.compute_capability}"
        return None

    def allocate(self, layers: int, rows: int, width: int, dtype: DTypeLike, *, packed: bool) -> Self:
        """Returns a zeroed pool of the same kind as this one."""
        if not packed:
            return dataclasses.replace(self, data=jnp.zeros((layers, rows, width), dtype), scales=None)
        # Only one row is traced, so that pools of every size share the trace.
        shapes = jax.jit(type(self).encode).eval_shape(self, jax.ShapeDtypeStruct((width,), dtype))
        data, scales = (jnp.zeros((layers, rows, *s.shape), s.dtype) for s in shapes)
        return dataclasses.replace(self, data=data, scales=scales)

    def write(self, layer: Layer, rows: Int32[Array, "n"], x: Float[Array, "n width"]) -> Self:
        """Returns the pool with `x` stored at `rows` of `layer`. A row of -1 stores nothing."""
        index = (layer, _nonnegative(rows, self.data.shape[1]))
        if self.scales is None:
            return dataclasses.replace(self, data=self.data.at[index].set(self.round(x), mode="drop"))
        data, scales = self.encode(x)
        return dataclasses.replace(
            self, data=self.data.at[index].set(data, mode="drop"), scales=self.scales.at[index].set(scales, mode="drop")
        )

    def read(self, layer: Layer, rows: Int32[Array, "*n"], dtype: DTypeLike) -> Float[Array, "*n width"]:
        """Returns the vectors at `rows` of `layer`. A row of -1 gives zeros, whatever the pool holds."""
        index = (layer, jnp.maximum(rows, 0))
        x = self.data[index] if self.scales is None else self.decode(self.data[index], self.scales[index])
        return jnp.where(rows[..., None] >= 0, x.astype(dtype), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LatentPool(Pool):
    """Attention's keys, which are also its values.

    A packed row is the plain channels in E4M3 followed by the rotary ones in bf16: 448 + 128 bytes at the released
    width. Its E8M0 scales, one per 64 plain channels, are padded to a multiple of 8 bytes.
    """

    rotary: int = dataclasses.field(default=64, metadata={"static": True})

    @classmethod
    def zeros(
        cls, layers: int, rows: int, width: int, dtype: DTypeLike, *, rotary: int = 64, quantized: bool, packed: bool
    ) -> Self:
        """Returns an empty pool.

        Args:
            layers: The layers that share the pool.
            rows: The vectors that each layer can hold.
            width: The channels of a vector, including the rotary ones.
            dtype: The type of the rows, unless they are packed.
            rotary: How many of the last channels carry the rotary embedding.
            quantized: Whether vectors are rounded when they are written.
            packed: Whether they are stored as bytes, which the GPU kernels need.
        """
        return cls(jnp.zeros(0), None, quantized, rotary).allocate(layers, rows, width, dtype, packed=packed)

    def encode(self, x: Array) -> tuple[Array, Array]:
        codes, scales = quantizers.encode_fp8(x[..., : -self.rotary])
        rotary = x[..., -self.rotary :].astype(jnp.bfloat16).view(jnp.uint8)
        padding = [(0, 0)] * (x.ndim - 1) + [(0, -scales.shape[-1] % 8)]
        return jnp.concatenate([codes, rotary], -1), jnp.pad(scales, padding)

    def decode(self, data: Array, scales: Array) -> Array:
        plain = data.shape[-1] - 2 * self.rotary
        values = quantizers.decode_fp8(data[..., :plain], scales[..., : plain // quantizers.FP8_BLOCK])
        return jnp.concatenate([values, data[..., plain:].view(jnp.bfloat16).astype(jnp.float32)], -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexPool(Pool):
    """The indexer's keys. Byte i of a packed row holds the E2M1 codes of channels i (low) and i + width / 2 (high)."""

    MAX_WIDTH: ClassVar[int] = 256

    @classmethod
    def zeros(cls, layers: int, rows: int, width: int, dtype: DTypeLike, *, quantized: bool, packed: bool) -> Self:
        """Returns an empty pool. The arguments are those of `LatentPool.zeros`."""
        return cls(jnp.zeros(0), None, quantized).allocate(layers, rows, width, dtype, packed=packed)

    def encode(self, x: Array) -> tuple[Array, Array]:
        codes, scales = quantizers.encode_fp4(x)
        low, high = jnp.split(codes, 2, axis=-1)
        return low | high << 4, scales

    def decode(self, data: Array, scales: Array) -> Array:
        return quantizers.decode_fp4(jnp.concatenate([data & 15, data >> 4], -1), scales)
