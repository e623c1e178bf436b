import jax
import numpy as np
import pytest

from pallas_kernels import gemm
from tests.pallas_kernels.gemm_support import FORMATS, abstract_weight, expand, release_tensors


@pytest.mark.parametrize("format", FORMATS)
def test_packing_keeps_every_bit_and_value(format):
    tensors = release_tensors(format, 2, 3, 256, 384)
    w = gemm.pack(format, *tensors)
    assert w.shape == (2, 3, 256, 384)
    for got, expected in zip(gemm.unpack(w), tensors, strict=False):
        np.testing.assert_array_equal(got, expected, strict=True)
    one = jax.tree.map(lambda leaf: np.asarray(leaf)[1, 2], w)
    np.testing.assert_array_equal(jax.jit(gemm.dequantize)(one), expand(format, *tensors)[1, 2].astype(np.float32))


@pytest.mark.parametrize("format", FORMATS[1:])
def test_any_bytes_survive_packing(format):
    rng = np.random.default_rng(0)
    tensors = [
        np.frombuffer(rng.bytes(t.nbytes), t.dtype).reshape(t.shape) for t in release_tensors(format, 2, 3, 256, 384)
    ]
    for got, expected in zip(gemm.unpack(gemm.pack(format, *tensors)), tensors, strict=False):
        assert np.asarray(got).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("format", "bits"), [("fp8", 8), ("fp8_32", 8), ("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_weights_stay_at_their_stored_size(format, bits):
    leaves = jax.tree.leaves(abstract_weight(format, 43, 32, 4096, 4096))
    assert all(leaf.shape[:2] == (43, 32) for leaf in leaves)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) < 1.005 * 43 * 32 * 4096**2 * bits / 8


def test_a_wrong_layout_is_refused_with_its_values():
    values, scales = release_tensors("mxfp4", 128, 128)
    with pytest.raises(ValueError, match=r"need scales uint8\[128, 8\], not uint8\[128, 4\]"):
        gemm.pack("nvfp4", values, scales, np.ones(1, np.float32))
    with pytest.raises(ValueError, match="multiples of 128, not 64 and 128"):
        gemm.pack("mxfp4", values[:64], scales[:64])
    with pytest.raises(ValueError, match="must be uint8, not int8"):
        gemm.pack("mxfp4", values.view(np.int8), scales)
    with pytest.raises(ValueError, match="not 'int4'"):
        gemm.pack("int4", values, scales)


@pytest.mark.parametrize(
    ("format", "bad"), [("fp8", np.inf), ("fp8_32", 255), ("mxfp4", 255), ("nvfp4", 127), ("nvfp4", 200)]
)
def test_a_scale_that_is_no_number_is_refused_with_its_place(format, bad):
    scales = release_tensors(format, 256, 256)[1]
    gemm.check_scales(format, scales)
    scales[1, 0] = bad
    with pytest.raises(ValueError, match=rf"at \(1, 0\) is {bad}"):
        gemm.check_scales(format, scales)
