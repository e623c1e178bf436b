"""Pools of cache rows: attention's latent vectors, and the indexer's keys."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, UInt8

from pallas_kernels import quantizers
from pallas_kernels.backend import Gpu

type Layer = int | Int32[Array, ""]


def _nonnegative(rows: Array, size: int) -> Array:
    """Sends -1 past the end, where a scatter drops it; left alone it would wrap to the last row."""
    return jnp.where(rows < 0, size, rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Rows stored as floats. `quantized` rows are rounded as the packed pools round them, but pass gradients."""

    WIDEST: ClassVar[int] = 1024  # that the fused kernels take

    data: Array  # [layers, rows, width]
    scales: UInt8[Array, "layers rows blocks"] | None = None  # set when `data` is packed into bytes
    quantized: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def packed(self) -> bool:
        return self.scales is not None

    def encode(self, x: Float[Array, "*n width"]) -> tuple[UInt8[Array, "*n bytes"], UInt8[Array, "*n blocks"]]:
        raise NotImplementedError

    def decode(self, data: UInt8[Array, "*n bytes"], scales: UInt8[Array, "*n blocks"]) -> Float[Array, "*n width"]:
        raise NotImplementedError

    def round(self, x: Float[Array, "*n width"]) -> Float[Array, "*n width"]:
        """What `x` reads back as."""
        if not self.quantized:
            return x
        return quantizers.straight_through(x, self.decode(*self.encode(lax.stop_gradient(x))))

    def obstacle(self, dtype: DTypeLike, width: int, gpu: Gpu | None) -> str | None:
        """Why the fused kernels cannot fill or read this pool with vectors of `width` from activations of `dtype`."""
        if not self.packed or dtype != jnp.bfloat16:
            return f"it needs bfloat16 and the quantised cache, not {dtype} and a pool of {self.data.dtype}"
        if not 64 <= width <= self.WIDEST or width & (width - 1):
            return f"the width must be a power of two from 64 to {self.WIDEST}, not {width}"
        if gpu is not None and gpu.compute_capability < 89:
            return f"it needs the FP8 casts of sm89, and this is sm{gpu.compute_capability}"
        return None

    def allocate(self, layers: int, rows: int, width: int, dtype: DTypeLike, *, packed: bool) -> Self:
        """A zeroed pool of this one's kind."""
        if not packed:
            return dataclasses.replace(self, data=jnp.zeros((layers, rows, width), dtype), scales=None)
        # Of one row, so that pools of every size share the trace.
        shapes = jax.jit(type(self).encode).eval_shape(self, jax.ShapeDtypeStruct((width,), dtype))
        data, scales = (jnp.zeros((layers, rows, *s.shape), s.dtype) for s in shapes)
        return dataclasses.replace(self, data=data, scales=scales)

    def write(self, layer: Layer, rows: Int32[Array, "n"], x: Float[Array, "n width"]) -> Self:
        """Stores `x` at `rows`, skipping those that are -1."""
        at = (layer, _nonnegative(rows, self.data.shape[1]))
        if self.scales is None:
            return dataclasses.replace(self, data=self.data.at[at].set(self.round(x), mode="drop"))
        data, scales = self.encode(x)
        return dataclasses.replace(
            self, data=self.data.at[at].set(data, mode="drop"), scales=self.scales.at[at].set(scales, mode="drop")
        )

    def read(self, layer: Layer, rows: Int32[Array, "*n"], dtype: DTypeLike) -> Float[Array, "*n width"]:
        """The vectors at `rows`, and zeros for -1 whatever the pool holds."""
        at = (layer, jnp.maximum(rows, 0))
        x = self.data[at] if self.scales is None else self.decode(self.data[at], self.scales[at])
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

    WIDEST: ClassVar[int] = 256

    @classmethod
    def zeros(cls, layers: int, rows: int, width: int, dtype: DTypeLike, *, quantized: bool, packed: bool) -> Self:
        return cls(jnp.zeros(0), None, quantized).allocate(layers, rows, width, dtype, packed=packed)

    def encode(self, x: Array) -> tuple[Array, Array]:
        codes, scales = quantizers.encode_fp4(x)
        low, high = jnp.split(codes, 2, axis=-1)
        return low | high << 4, scales

    def decode(self, data: Array, scales: Array) -> Array:
        return quantizers.decode_fp4(jnp.concatenate([data & 15, data >> 4], -1), scales)
