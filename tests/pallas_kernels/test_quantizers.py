import jax
import ml_dtypes
import numpy as np

from pallas_kernels import quantizers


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
