"""What can be checked of the GPU kernels without a GPU: their plans, their lowering, and their shared memory."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import partial_eval

from pallas_kernels import gemm
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend, Gpu
from pallas_kernels.experts import routed_experts
from pallas_kernels.gemm import Config, hopper, planner, ptx, schedule
from pallas_kernels.gemm.problem import Problem
from tests.pallas_kernels.gemm_support import abstract_weight
from tests.pallas_kernels.mosaic import lower_kernels

Shape = jax.ShapeDtypeStruct
OTHER_GPUS = {80: Gpu("A100", 80, 108), 89: Gpu("L40S", 89, 142), 100: Gpu("B200", 100, 148), 120: RTX_PRO_6000}


def experts_call(format, tokens, backend):
    shapes = [Shape((tokens, 4096), jnp.bfloat16), Shape((tokens, 3, 6), jnp.float32)]
    shapes += [abstract_weight(format, 43, 32, 4096, k) for k in (4096, 2048)]
    return functools.partial(routed_experts, swiglu_limit=10.0, fill=1 / 8, backend=backend), [*shapes, 7]


def matmul_call(format, tokens, shape, backend, **options):
    x = Shape((tokens, *shape[:-2], shape[-1]), jnp.bfloat16)
    return functools.partial(gemm.matmul, backend=backend, **options), [x, abstract_weight(format, 43, *shape), 7]


def check_kernel(kernel, problem):
    """The kernel that was lowered is the one that the planner priced."""
    config = planner.plan("pallas", problem, H100)
    assert kernel.name == f"{'grouped' if problem.ragged else 'gemm'}_{problem.format}_{problem.n}x{problem.k}"
    assert kernel.cluster == config.splits and kernel.blocks <= H100.sm_count
    assert kernel.threads == 128 * (config.warpgroups * config.slices + 1)
    assert kernel.shared_memory <= planner.hopper_shared_memory(problem, config, H100) <= H100.shared_memory
    assert kernel.wgmmas == {config.block_rows: config.tiles * config.block_k // config.slices // 16}
    assert ("st.async" in kernel.text) == (config.splits > 1)


@pytest.mark.parametrize(
    ("format", "tokens", "shape"),
    [("fp8", 1, (1536, 7168)), ("fp8", 4096, (8, 1024, 4096)), ("dense", 10, (256, 4096)), ("nvfp4", 3, (128, 128))],
)
def test_the_hopper_kernel_lowers(format, tokens, shape):
    fn, args = matmul_call(format, tokens, shape, Backend("pallas", H100))
    (kernel,) = lower_kernels(fn, *args)
    check_kernel(kernel, Problem(format, tokens, math.prod(shape[:-2]), *shape[-2:]))


def test_the_ragged_hopper_kernel_lowers_inside_shard_map():
    def local(x, w, sizes):
        return gemm.grouped_matmul(x, w, 7, sizes, swiglu_limit=10.0, fill=1 / 8, backend=Backend("pallas", H100))

    mesh, split = jax.sharding.AbstractMesh((8,), ("expert",), (jax.sharding.AxisType.Auto,)), jax.P("expert")
    fn = jax.shard_map(
        local, mesh=mesh, in_specs=(split, jax.P(None, "expert"), split), out_specs=split, check_vma=False
    )
    w = abstract_weight("mxfp4", 61, 384, 6144, 7168)
    (kernel,) = lower_kernels(fn, Shape((8 * 480, 7168), jnp.bfloat16), w, Shape((384,), jnp.int32))
    check_kernel(kernel, Problem("mxfp4", 480, 48, 6144, 7168, ragged=True, swiglu=True, fill=1 / 8))


def test_the_hopper_kernel_s_grouped_scheduler_covers_every_row_and_column_once(monkeypatch):
    """Its warp is 32 lanes of a `vmap` here."""
    monkeypatch.setattr(ptx, "warp_sum", lambda x: jax.lax.psum(x, "lane"))
    monkeypatch.setattr(
        ptx, "warp_cumsum", lambda x: jax.lax.all_gather(x, "lane").cumsum()[jax.lax.axis_index("lane")]
    )
    problem, config = Problem("fp8", 600, 48, 384, 128, ragged=True), Config(16)

    @jax.jit
    def work_tiles(sizes):
        def in_lane(lane):
            scheduler = schedule.GroupedScheduler(problem, config, sizes_gmem=sizes, lane=lane)
            indices = jnp.arange(problem.max_work_tiles(config))
            return scheduler.count(), jnp.stack(jax.lax.map(scheduler.work_tile, indices), 1)

        return jax.vmap(in_lane, axis_name="lane", out_axes=0)(jnp.arange(32))

    rng = np.random.default_rng(0)
    one_full = np.r_[np.zeros(47, int), 600]
    most_tiles = np.r_[np.full(34, 17), np.ones(14, int)]
    for sizes in (one_full, most_tiles, *(rng.integers(0, 35, (8, 48)) * (rng.random((8, 48)) < 0.4))):
        counts, tiles = jax.device_get(work_tiles(sizes.astype(np.int32)))
        ends = sizes.cumsum()
        expected = [
            [group, row, ends[group], column]
            for group in range(48)
            for row in range(ends[group] - sizes[group], ends[group], 16)
            for column in range(3)
        ]
        assert tiles[0, : counts[0]].tolist() == expected


@pytest.mark.parametrize(
    ("capability", "format", "tokens"),
    [
        (80, "nvfp4", 80),
        (89, "fp8", 80),
        (90, "fp8", 80),
        pytest.param(120, "fp8_32", 32768, marks=pytest.mark.extra),
        (100, "mxfp4", 80),
        (120, "mxfp4", 32768),
    ],
)
def test_the_triton_kernels_compile_within_shared_memory(capability, format, tokens):
    from tests.support.triton_cpu import compile_launches

    fn, args = experts_call(format, tokens, Backend("triton", OTHER_GPUS.get(capability, H100)))
    names = ["gemm_product", "gemm_product"]
    if tokens > 1024:
        names = ["dispatch_tokens_of_pass", *names, "combine_token"]
    elif capability == 80:  # dispatch and combine use nothing newer
        names = ["dispatch_token", *names, "combine_token"]
    assert [kernel.name for kernel in compile_launches(fn, *args, only=names)] == names


@pytest.mark.parametrize(("kernel", "gpu"), [("pallas", H100), ("triton", H100), ("triton", RTX_PRO_6000)])
def test_every_shape_has_a_plan_that_the_hardware_allows(kernel, gpu):
    """The limits are worked out from the kernels' own buffers, and not with the planner's rules."""
    shapes = [(128, 128), (384, 256), (1536, 7168), (6144, 7168), (7168, 3072), (129280, 4096)]
    cases = list(itertools.product(("dense", "mxfp4"), (1, 129, 5000), shapes))
    v41_shapes = [(1792, 5120), (32768, 1280), (4608, 5120), (5120, 2304), (25600, 6144)]
    cases += itertools.product(("fp8_32", "mxfp4"), (1, 5000), v41_shapes)
    for format, rows, (n, k) in cases:
        for problem in (Problem(format, rows, 1, n, k), Problem(format, rows, 48, n, k, True, True, 1 / 8)):
            config = planner.plan(kernel, problem, gpu)
            consumers = config.warpgroups * config.slices
            accumulator_registers = config.tiles * config.block_rows // 2  # of a thread
            threads = 128 * (consumers + (kernel == "pallas"))
            assert accumulator_registers + 32 <= min(255, 65536 // threads), (problem, config)
            if kernel == "pallas" or format != "dense":  # only Triton's dense loads are masked
                assert k % (config.block_k * config.splits) == 0, (problem, config)
            if kernel == "pallas":
                buffers = hopper._scratch_types(problem, config, gpu).values()
                sizes = [math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize for buffer in buffers]
                assert sum(sizes) <= gpu.shared_memory, (problem, config)
                assert problem.grid(config, gpu) * config.splits <= gpu.sm_count, (problem, config)  # all are resident


def test_plans_follow_the_rows_and_fill_the_gpu():
    decode = Problem("mxfp4", 480, 32, 4096, 4096, ragged=True, swiglu=True, fill=1 / 8)
    assert planner.plan("pallas", decode, H100).block_rows <= 16
    assert planner.plan("pallas", dataclasses.replace(decode, rows=6 * 32768), H100).block_rows == 128
    narrow = Problem("fp8", 10, 1, 1536, 4096)
    config = planner.plan("pallas", narrow, H100)
    assert 90 <= narrow.grid(config, H100) * config.splits <= 2 * H100.sm_count


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (Config(12), "multiple of 8"),
        (Config(16, block_k=384), "must divide K = 4096"),
        (Config(16, block_k=512, stages=8), "bytes of shared memory, and there are 232448"),
        (Config(256, stages=2), "fit in registers"),
        (Config(16, stages=0), "positive"),
    ],
)
def test_a_config_that_cannot_run_is_refused(config, reason):
    fn, args = matmul_call("fp8", 16, (4096, 4096), Backend("pallas", H100), config=config)
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(fn, *args)


def test_a_triton_call_goes_through_jax_s_removal_of_dead_code():
    pytest.importorskip("jax_triton")
    call, arguments = experts_call("mxfp4", 16, Backend("triton", H100))
    jaxpr, used_inputs = partial_eval.dce_jaxpr(jax.make_jaxpr(call)(*arguments).jaxpr, [True])
    assert all(used_inputs) and "triton_kernel_call" in str(jaxpr)
