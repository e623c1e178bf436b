"""The layout of a packed matrix: tiles of 64 x 64 weights, each a run of 32-bit words with its scales at the end.

The layout is made at load time, as Marlin's is, so that the GEMM's mainloop does as little as it can. A run of tiles
is contiguous, so one bulk copy fetches weights and scales together.

Weights are the register operand of the tensor cores, so a tile holds them in the order that its 128 threads need.
Thread (warp, quad, lane) of (4, 8, 4) owns rows `16 warp + 2 quad + {0, 1}`. Its register (step, half, row) of
(4, 2, 2) holds columns `16 step + 8 half + 2 lane + {0, 1}` of one of them. The two rows are neighbours so that their
results leave in one store.

Dequantising needs no cast. A code's bits, placed at the sign, the lowest exponent bits and the highest mantissa bits of
a bf16, read as its value times 2**-126 (e2m1) or 2**-120 (e4m3), subnormals included. The bits are stored so that few
shifts and masks put them there, and the scales so that multiplying by them removes that factor.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

TILE = 64
# The 32-bit words of a tile, by format.
CODE_WORDS = {"fp8": 1024, "fp8_32": 1024, "mxfp4": 512, "nvfp4": 512}
SCALE_WORDS = {"fp8": 4, "fp8_32": 4, "mxfp4": 32, "nvfp4": 64}

# For each register in a word, the (left shift, mask) terms whose union it is. A mask applies to both 16-bit halves.
_FP4_MOVES = (((0, 0x81C0),), ((3, 0x81C0),), ((6, 0x81C0),), ((1, 0x8000), (-3, 0x0180), (-7, 0x0040)))
_FP8_MOVES = (((0, 0x87F0),), ((4, 0x80F0), (-4, 0x0700)))
MOVES = {"fp8": _FP8_MOVES, "fp8_32": _FP8_MOVES, "mxfp4": _FP4_MOVES, "nvfp4": _FP4_MOVES}
BOTH_HALVES = 0x10001
FP8_FORMATS = ("fp8", "fp8_32")

# The kernels decode NVFP4 weights this many times too small, as the largest scale times 2**126 would overflow.
NVFP4_GAIN = 256.0


class _Order:
    """A reordering of a matrix's elements into tiles, as a reshape and a transpose.

    Args:
        stored: The names of the axes within a tile, in the order in which they are stored.
        **columns: The axes that a tile's columns split into, and their sizes. Its rows split into (warp, quad, row).
    """

    def __init__(self, stored: str, **columns: int) -> None:
        self.sizes = {"n": -1, "warp": 4, "quad": 8, "row": 2, "k": -1} | columns
        self.axes = [list(self.sizes).index(name) for name in ("n", "k", *stored.split())]
        self.columns = int(np.prod(list(columns.values())))

    def _shape(self, n: int, k: int) -> list[int]:
        return list((self.sizes | {"n": n, "k": k}).values())

    def to_tiles(self, matrix: Array) -> Array:
        *leading, rows, columns = matrix.shape
        n = rows // TILE
        k = columns // self.columns
        split = matrix.reshape(-1, *self._shape(n, k))
        return split.transpose(0, *(1 + a for a in self.axes)).reshape(*leading, n, k, -1)

    def to_matrix(self, tiles: Array) -> Array:
        *leading, n, k, _ = tiles.shape
        split = tiles.reshape(-1, *(self._shape(n, k)[a] for a in self.axes))
        return split.transpose(0, *(1 + np.argsort(self.axes))).reshape(*leading, n * TILE, -1)


# A thread reads 16 bytes at a time, so its FP8 registers lie in two parts.
_FP8_ORDER = _Order("part warp quad lane step half row", part=2, step=2, half=2, lane=4)
_FP4_ORDER = _Order("warp quad lane step half row", step=4, half=2, lane=4)
_SCALE_ORDER = {
    "mxfp4": _Order("warp quad row group", group=2),
    "nvfp4": _Order("warp quad word row group", word=2, group=2),
}


def encode(format: str, values: Array, scales: Array, global_scale: Array | None) -> tuple[Array, Array]:
    """Packs the release's tensors into uint32[..., N/64, K/64, words], and a float32[..., N/128] factor for results.

    For FP8 that factor is 1 unless a block of rows has scales large enough to overflow the decoding. For MXFP4 it takes
    out the block's largest scale, which is then stored as 254, so that a kernel can fold the others into E4M3 codes.
    """
    if format == "fp8":
        exponent = (_bits(scales) >> 23 & 0xFF).astype(jnp.int32) - 127
        excess = jnp.maximum(exponent.max(-1) - 6, 0)
        scale_words = _fp8_scale_words(scales, scales * _power_of_two(120 - excess)[..., None])
    elif format == "fp8_32":
        excess = jnp.maximum(scales.reshape(*scales.shape[:-2], -1, 4 * scales.shape[-1]).max(-1), 134) - 134
        scale_words = _fp8_32_scale_words(scales + jnp.repeat(120 - excess, 4, axis=-1)[..., None])
    else:
        if format == "mxfp4":
            largest = jnp.maximum(scales.reshape(*scales.shape[:-2], -1, 128 * scales.shape[-1]).max(-1), 2)
            excess = largest.astype(jnp.int32) - 128
            scales = scales + jnp.repeat(254 - largest, 128, axis=-1)[..., None]
        scale_words = _from_bytes(_SCALE_ORDER[format].to_tiles(scales), jnp.uint32)
    words = jnp.concatenate([_encode_codes(format, values), scale_words], axis=-1)
    return words, _power_of_two(excess) if global_scale is None else global_scale


def decode(format: str, words: Array, factor: Array) -> tuple[Array, Array, Array | None]:
    """Returns the values, scales and global scale that `encode` was given."""
    values = _decode_codes(format, words[..., : CODE_WORDS[format]])
    scale_words = words[..., CODE_WORDS[format] :]
    if format == "fp8":
        return values, lax.bitcast_convert_type(scale_words[..., ::2, ::2, 1], jnp.float32), None
    if format == "fp8_32":
        *leading, n, k, _ = words.shape
        exponents = (scale_words >> 7).astype(jnp.uint8).reshape(*leading, n, k, 2, 2).swapaxes(-2, -3)
        shifts = jnp.repeat(120 - _exponent(factor), 4, axis=-1)[..., None]
        return values, exponents.reshape(*leading, 2 * n, 2 * k) - shifts, None
    scales = _SCALE_ORDER[format].to_matrix(_to_bytes(scale_words))
    if format == "nvfp4":
        return values, scales, factor
    return values, scales - jnp.repeat(126 - _exponent(factor), 128, axis=-1)[..., None], None


def _fp8_scale_words(scales: Array, multiplier: Array) -> Array:
    """Returns each tile's multiplier as the sum of two bf16, since it need not be a power of two, and its scale."""
    high = _bits(multiplier) >> 16 << 16
    low = (multiplier - lax.bitcast_convert_type(high, jnp.float32)).astype(jnp.bfloat16)
    words = jnp.stack([high | lax.bitcast_convert_type(low, jnp.uint16), _bits(scales)], axis=-1)
    words = jnp.pad(words, [(0, 0)] * scales.ndim + [(0, SCALE_WORDS["fp8"] - 2)])
    return words.repeat(2, axis=-3).repeat(2, axis=-2)


def _fp8_32_scale_words(exponents: Array) -> Array:
    """Returns a word for each 32 x 32 quarter of a tile, row by row. Both its halves hold the multiplier as a bf16."""
    *leading, n, k = exponents.shape
    quarters = exponents.reshape(*leading, n // 2, 2, k // 2, 2).swapaxes(-2, -3).reshape(*leading, n // 2, k // 2, 4)
    return (quarters.astype(jnp.uint32) << 7) * BOTH_HALVES


def _encode_codes(format: str, values: Array) -> Array:
    """Spreads each pair of codes into the bf16x2 register that it should become, and then undoes `MOVES`."""
    if format in FP8_FORMATS:
        pairs = _FP8_ORDER.to_tiles(_from_bytes(values, jnp.uint16)).astype(jnp.uint32)
        codes = pairs & 0xFF | pairs >> 8 << 16
        registers = (codes & 0x80 * BOTH_HALVES) << 8 | (codes & 0x7F * BOTH_HALVES) << 4
    else:
        pairs = _FP4_ORDER.to_tiles(values).astype(jnp.uint32)
        codes = pairs & 0xF | pairs >> 4 << 16
        registers = (codes & 0x8 * BOTH_HALVES) << 12 | (codes & 0x7 * BOTH_HALVES) << 6
    registers = registers.reshape(*registers.shape[:-1], -1, len(MOVES[format]))
    terms = (
        _shift(registers[..., i] & np.uint32(mask * BOTH_HALVES), -shift)
        for i, moves in enumerate(MOVES[format])
        for shift, mask in moves
    )
    return functools.reduce(operator.or_, terms)


def _decode_codes(format: str, words: Array) -> Array:
    """Applies `MOVES` as the kernels do, and collects the codes' bits from the registers that result."""

    def register(moves: tuple[tuple[int, int], ...]) -> Array:
        terms = (_shift(words, shift) & np.uint32(mask * BOTH_HALVES) for shift, mask in moves)
        return functools.reduce(operator.or_, terms)

    registers = jnp.stack([register(moves) for moves in MOVES[format]], axis=-1).reshape(*words.shape[:-1], -1)
    if format in FP8_FORMATS:
        codes = registers >> 8 & 0x80 * BOTH_HALVES | registers >> 4 & 0x7F * BOTH_HALVES
        return _to_bytes(_FP8_ORDER.to_matrix((codes | codes >> 8).astype(jnp.uint16)))
    codes = registers >> 12 & 0x8 * BOTH_HALVES | registers >> 6 & 0x7 * BOTH_HALVES
    return _FP4_ORDER.to_matrix((codes | codes >> 12).astype(jnp.uint8))


def _shift(x: Array, left: int) -> Array:
    return x << left if left >= 0 else x >> -left


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)


def _exponent(power_of_two: Array) -> Array:
    return ((_bits(power_of_two) >> 23) - 127).astype(jnp.uint8)


def _from_bytes(data: Array, dtype: DTypeLike) -> Array:
    return lax.bitcast_convert_type(data.reshape(*data.shape[:-1], -1, jnp.dtype(dtype).itemsize), dtype)


def _to_bytes(data: Array) -> Array:
    return lax.bitcast_convert_type(data, jnp.uint8).reshape(*data.shape[:-1], -1)
