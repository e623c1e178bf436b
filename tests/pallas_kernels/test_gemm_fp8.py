"""The GEMMs with FP8 activations, against float64 products of inputs that NumPy has rounded."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import gemm
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend, Gpu
from pallas_kernels.experts import routed_experts
from pallas_kernels.gemm import fp8
from pallas_kernels.gemm.fp8 import fragments
from pallas_kernels.gemm.fp8.layout import MXFP4_GAIN, MXFP4_SPAN, Tiling, row_words
from tests.pallas_kernels.gemm_support import (
    BACKENDS,
    BF16,
    ON_GPU,
    abstract_weight,
    error,
    expand,
    normal,
    random_weight,
    release_tensors,
    run,
    swiglu,
)
from tests.pallas_kernels.mosaic import lower_kernels
from tests.support.ptx_cpu import THREADS, Machine

E4M3 = ml_dtypes.float8_e4m3fn
FORMATS = ("fp8", "fp8_32", "mxfp4")
# The result's rounding to bf16 gives 1.7e-3, and Hopper's FP8 tensor cores keep about 14 bits of a sum. Leaving x
# unrounded would give 2.6e-2.
TOLERANCE = 4e-3
ROWS = 700 if ON_GPU else 20
K = 1152 if ON_GPU else 256


def fq8(x, block=128):
    """DeepSeek's quantiser."""
    blocks = x.astype(np.float64).reshape(*x.shape[:-1], -1, block)
    scales = 2 ** np.ceil(np.log2(np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-4) / 448))
    return ((blocks / scales).astype(E4M3).astype(np.float64) * scales).reshape(x.shape)


def activations(*shape):
    """Rows and blocks differ in size, so that a scale which is taken from the wrong one shows."""
    rng = np.random.default_rng(1)
    sizes = 2.0 ** rng.integers(-2, 3, (*shape[:-1], shape[-1] // 32)).repeat(32, -1)
    return (normal(0, *shape) * sizes * 2.0 ** rng.integers(-4, 5, (*shape[:-1], 1))).astype(BF16)


def worst_row(got, expected):
    return (np.linalg.norm(np.float64(got) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("format", "groups", "out_dtype"), [("fp8", (), "bfloat16"), ("fp8_32", (2,), "bfloat16"), ("mxfp4", (), "float32")]
)
def test_matmul(backend, format, groups, out_dtype):
    w, exact = random_weight(format, 2, *groups, 384 if ON_GPU else 128, K)
    x = activations(ROWS, *groups, K)
    block = 32 if format == "fp8_32" else 128
    got = run(fp8.matmul, x, w, 1, block=block, out_dtype=out_dtype, backend=backend)
    assert got.dtype == out_dtype
    assert worst_row(got, np.einsum("t...k,...nk->t...n", fq8(x, block), exact[1], optimize=True)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "block_rows", "k"), [("fp8", 256, 640), ("fp8", 192, 128), ("fp8_32", 256, 256)])
def test_a_pallas_block_stores_one_work_tile_while_it_loads_the_next(format, block_rows, k):
    w, exact = random_weight(format, 1, 4096, k)
    x = activations(3003, k)

    def op(x, w, backend):
        tiling = Tiling(block_rows, stages=4, cluster=2, store_rows=128)
        return fp8.multiply(fp8.quantize(x, block=128, backend=backend), w, 0, backend=backend, tiling=tiling)

    assert worst_row(run(op, x, w, backend="pallas"), fq8(x) @ exact[0].T) < TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", ["mxfp4", pytest.param("fp8", marks=[] if ON_GPU else pytest.mark.extra)])
def test_grouped_matmul_of_a_swiglu(backend, format):
    """On a GPU the groups take each width of wgmma, and end at and between the boxes that TMA stores."""
    sizes = np.int32([790, 0, 1, 256, 129, 97, 513] if ON_GPU else [3, 0, 9])
    w, exact = random_weight(format, 2, len(sizes), 256 if ON_GPU else 128, K)
    x = 3 * normal(0, sizes.sum() + 5, 2 * K)
    x[-5:] = np.nan

    def op(x, w, sizes, backend):
        rows = fp8.quantize(x, block=128, swiglu_limit=4.0, group_sizes=sizes, backend=backend)
        return fp8.multiply(rows, w, 1, group_sizes=sizes, backend=backend)

    got = run(op, x, w, sizes, backend=backend)[:-5]
    rounded = np.split(fq8(swiglu(np.float64(x[:-5]), 4.0).astype(BF16)), np.cumsum(sizes)[:-1])
    expected = np.concatenate([rows @ matrix.T for rows, matrix in zip(rounded, exact[1], strict=True)])
    # A GPU's sigmoid is approximate, which sends a few of the values to a neighbouring code.
    assert error(got, expected) < TOLERANCE and worst_row(got, expected) < 0.03


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_block_of_weights_may_have_a_scale_of_zero_or_below(backend):
    values, scales = release_tensors("fp8", 1, 128, 512)
    scales[0, 0] = [0, 2.0**-9, 0, -3e-3]
    x = activations(ROWS, 512)
    got = run(fp8.matmul, x, gemm.pack("fp8", values, scales), 0, block=128, backend=backend)
    assert worst_row(got, fq8(x) @ expand("fp8", values, scales)[0].T) < TOLERANCE


def test_one_scale_for_a_row_gives_the_values_of_one_for_each_block():
    """Only values that are E4M3's subnormals under the row's scale can differ, by 2**-18 of the row's largest."""
    x = activations(4, 640)
    x[0] = 0
    x[1, 5] = 1e4
    words = run(fp8.quantize, x, block=128, backend="triton")
    codes = words[:, :320].copy().view(E4M3).reshape(4, -1, 8, 2).swapaxes(2, 3).reshape(4, 640)
    got = codes.astype(np.float64) * words[:, 320:321].astype(np.float64)
    largest = np.abs(np.float64(x)).max(1, keepdims=True)
    assert words.shape == (4, row_words(640))
    assert (np.abs(got - fq8(x)) <= np.where(np.abs(x) < largest * 2.0**-13, largest * 2.0**-17, 0)).all()


def spanning(binades):
    values, scales = release_tensors("mxfp4", 1, 128, 128)
    return values, np.uint8(120 - np.arange(scales.size).reshape(scales.shape) % (binades + 1))


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_tile_becomes_the_wgmma_operand(format):
    values, scales = spanning(MXFP4_SPAN) if format == "mxfp4" else release_tensors(format, 1, 128, 128)
    w = gemm.pack(format, values[0], scales[0])
    machine, thread = Machine(2**16), np.arange(THREADS)
    tile = machine.put(np.asarray(w.values)[1, 1])
    registers = machine.run(fragments._unpack_ptx(format)[1:-1].replace(" + ", "+"), {"$8": tile.address, "$9": thread})
    got = np.zeros((64, 64))
    for i, (step, row) in enumerate(np.ndindex(4, 2)):
        columns = (16 * step + 2 * (thread % 4))[:, None] + np.array([0, 8, 1, 9])
        got[2 * (thread[:, None] // 4) + row, columns] = np.uint32(registers[f"${i}"]).view(E4M3).reshape(-1, 4)
    if format == "mxfp4":
        np.testing.assert_array_equal(got * MXFP4_GAIN * w.factor.item(), expand(format, values, scales)[0, 64:, 64:])
    else:
        np.testing.assert_array_equal(got, values.view(E4M3)[0, 64:, 64:].astype(np.float64))


def test_scales_fold_unless_those_of_some_values_span_too_much():
    values, scales = (tensor.repeat(6, 0) for tensor in spanning(MXFP4_SPAN))
    for layer, (row, group) in enumerate([(2, 0), (2, 3), (77, 2), (77, 1), (77, 1)], 1):
        scales[layer, row, group] = 120 - MXFP4_SPAN - 1
    values[4:, 77, 16:32] = 0x88  # negative zeros
    values[5, 77, 31] = 0x18
    assert fp8.folds_exactly(gemm.pack("mxfp4", values, scales)).tolist() == [True, False, False, False, True, False]


def test_the_kernels_refuse_what_they_cannot_multiply():
    backend = Backend("pallas", H100)
    rows = jnp.zeros((4, row_words(128)), jnp.bfloat16)
    with pytest.raises(ValueError, match="not in nvfp4"):
        fp8.multiply(rows, random_weight("nvfp4", 1, 128, 128)[0], 0, backend=backend)
    with pytest.raises(ValueError, match="256 values has 192 words"):
        fp8.multiply(rows, random_weight("fp8", 1, 128, 256)[0], 0, backend=backend)
    with pytest.raises(ValueError, match="bfloat16 activations, not float32"):
        fp8.quantize(jnp.zeros((4, 128)), block=128, backend=backend)


def grouped_call(format, backend):
    shapes = [jax.ShapeDtypeStruct((24576, row_words(4096)), jnp.bfloat16), abstract_weight(format, 43, 32, 4096, 4096)]
    return functools.partial(fp8.multiply, layer=7, group_sizes=jnp.ones(32, jnp.int32), backend=backend), *shapes


@pytest.mark.parametrize("format", ["mxfp4", pytest.param("fp8", marks=pytest.mark.extra)])
def test_the_hopper_kernel_fits_and_uses_the_fp8_tensor_cores(format):
    (kernel,) = lower_kernels(*grouped_call(format, Backend("pallas", H100)))
    assert kernel.shared_memory < H100.shared_memory and kernel.blocks <= H100.sm_count
    assert "m64n256k32.f32.e4m3.e4m3" in kernel.text and not kernel.wgmmas


@pytest.mark.parametrize(
    ("gpu", "native_fp4", "instruction"),
    [
        (RTX_PRO_6000, True, "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale"),
        pytest.param(Gpu("B200", 100, 148), True, "kind::mxf8f6f4.block_scale", marks=pytest.mark.extra),
        pytest.param(RTX_PRO_6000, False, "m16n8k32.row.col.f32.e4m3.e4m3", marks=pytest.mark.extra),
        pytest.param(Gpu("L40S", 89, 142), False, "m16n8k32.row.col.f32.e4m3.e4m3", marks=pytest.mark.extra),
    ],
)
def test_the_triton_kernel_compiles_to_the_instruction(gpu, native_fp4, instruction):
    from tests.support.triton_cpu import compile_launches

    (kernel,) = compile_launches(*grouped_call("mxfp4", Backend("triton", gpu, native_fp4=native_fp4)))
    assert instruction in kernel.asm["ptx"]


@pytest.mark.parametrize("gpu", [RTX_PRO_6000, Gpu("B200", 100, 148)])
def test_the_block_scaled_operands_stand_for_the_weights(gpu):
    """Triton's interpreter takes the place of Blackwell's instruction."""
    if ON_GPU:
        pytest.skip("`dsv4jax check` tests the instruction on a GPU that has it")
    w, exact = random_weight("mxfp4", 1, 128, 256)
    x = activations(ROWS, 256)

    def op(x, w, backend):
        return fp8.matmul(x, w, 0, block=128, backend=Backend("triton", gpu, native_fp4=True))

    assert worst_row(run(op, x, w, backend="triton"), fq8(x) @ exact[0].T) < TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
def test_routed_experts_round_both_inputs(backend):
    tokens = 600 if ON_GPU else 3
    (w13, exact13), (w2, exact2) = random_weight("mxfp4", 1, 2, 256, 128), random_weight("mxfp4", 1, 2, 128, 128)
    x = normal(0, tokens, 128)
    experts = np.resize(np.float32([[0, 1], [-1, -1], [1, -1]]), (tokens, 2))
    choices = np.stack([experts, np.full_like(experts, 0.5)], 1)

    def op(x, choices, w13, w2, backend):
        rows = jnp.pad(fp8.quantize(x, block=128, backend=backend), ((0, 0), (0, 64)))  # as the exchange delivers them
        return routed_experts(rows, choices, w13, w2, 0, swiglu_limit=10.0, fp8_block=128, backend=backend)

    expected = np.zeros(x.shape)
    for expert in range(2):
        hidden = swiglu(np.float64((fq8(x) @ exact13[0, expert].T).astype(BF16)), 10.0).astype(BF16)
        expected += 0.5 * (experts == expert).sum(1, keepdims=True) * (fq8(hidden) @ exact2[0, expert].T)
    # On a GPU, the sums' last bits send a few hidden values to a neighbouring code.
    assert error(run(op, x, choices, w13, w2, backend=backend), expected) < (0.012 if ON_GPU else TOLERANCE)
