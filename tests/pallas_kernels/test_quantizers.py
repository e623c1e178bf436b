from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import quantizers
from pallas_kernels.pools import IndexPool, LatentPool


def test_fp4_rounds_as_a_cast_does_but_for_the_sign_of_negative_zero():
    every_bf16 = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    size = np.abs(every_bf16)
    values = every_bf16[(size <= 6) & ((size == 0) | (size >= 2.0**-126))]
    blocks = np.full((len(values), 32), 6, np.float32)  # so that every scale is 1
    blocks[:, 0] = values
    codes, exponents = jax.jit(quantizers.encode_fp4)(blocks)
    expected = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert (np.asarray(exponents) == 127).all()
    assert sorted(expected[values == 0]) == [0, 8]
    np.testing.assert_array_equal(np.asarray(codes)[:, 0], np.where(values == 0, 0, expected))


def test_nvfp4_rounds_scales_and_values_as_casts_do():
    """A block's largest value is each bf16 in turn, and its others lie on every tie and beside it."""
    largest = np.arange(0x3800, 0x4600, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float64)[:, None]
    scale = np.clip(largest / 6, 2.0**-9, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    others = np.clip(scale * np.r_[0, ties, -ties * (1 + 2.0**-10)], -largest, largest)
    blocks = np.concatenate([largest, others], 1)
    expected = scale * np.clip(blocks / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
    got = jax.jit(lambda x: quantizers.decode_nvfp4(*quantizers.encode_nvfp4(x)))(blocks.astype(np.float32))
    np.testing.assert_array_equal(got, expected)


def test_v41_rows_take_their_stated_bytes():
    def row_bytes(kind, width, **options):
        pool = jax.eval_shape(lambda: kind.zeros(1, 1, width, np.float32, quantized=True, packed=True, **options))
        return pool.data.size + pool.scales.size

    assert row_bytes(LatentPool, 512, format="mxfp8") == 528
    assert row_bytes(LatentPool, 512, format="nvfp4") == 288
    assert row_bytes(IndexPool, 128, hadamard=False) == 68
    with pytest.raises(ValueError, match="not 'fp4'"):
        row_bytes(LatentPool, 512, format="fp4")
    with pytest.raises(ValueError, match="multiple of 64, not 96"):
        row_bytes(LatentPool, 96, format="mxfp8")


def test_v41_rows_round_as_the_reference_program_does():
    stored = np.load(Path(__file__).parents[1] / "golden/v41-tiny.npz")
    x, rows = stored["quantizer_input"], np.arange(len(stored["quantizer_input"]))

    @jax.jit
    def read_back(x):
        sizes, packed = (1, *x.shape, x.dtype), {"quantized": True, "packed": True}
        pools = {
            "window": LatentPool.zeros(*sizes, **packed, format="mxfp8"),
            "entry": LatentPool.zeros(*sizes, **packed, format="nvfp4"),
            "index": IndexPool.zeros(*sizes, **packed, hadamard=False),
        }
        return {name: (pool.round(x), pool.write(0, rows, x).read(0, rows, x.dtype)) for name, pool in pools.items()}

    for name, results in read_back(x).items():
        np.testing.assert_array_equal(results, [stored[f"quantized_{name}"]] * 2, err_msg=name)
