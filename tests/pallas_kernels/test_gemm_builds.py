"""What can be checked of the GPU kernels without a GPU: their plans, their lowering, and their shared memory."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import gemm
from pallas_kernels import tuning as tables
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend, Gpu
from pallas_kernels.experts import routed_experts
from pallas_kernels.gemm import Config, planner
from pallas_kernels.gemm.problem import Problem
from tests.pallas_kernels.gemm_support import abstract_weight

Shape = jax.ShapeDtypeStruct
OTHER_GPUS = {80: Gpu("A100", 80, 108), 89: Gpu("L40S", 89, 142), 100: Gpu("B200", 100, 148), 120: RTX_PRO_6000}


def experts_call(format, tokens, backend):
    shapes = [Shape((tokens, 4096), jnp.bfloat16), Shape((tokens, 3, 6), jnp.float32)]
    shapes += [abstract_weight(format, 43, 32, 4096, k) for k in (4096, 2048)]
    return functools.partial(routed_experts, swiglu_limit=10.0, fill=1 / 8, backend=backend), [*shapes, 7]


def matmul_call(format, tokens, shape, backend, **options):
    x = Shape((tokens, *shape[:-2], shape[-1]), jnp.bfloat16)
    return functools.partial(gemm.matmul, backend=backend, **options), [x, abstract_weight(format, 43, *shape), 7]


def lower(fn, args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("format", "tokens", "shape"),
    [("fp8", 1, (1536, 7168)), ("fp8", 4096, (8, 1024, 4096)), ("dense", 10, (256, 4096)), ("nvfp4", 3, (128, 128))],
)
def test_the_hopper_kernel_lowers(format, tokens, shape):
    assert "mosaic_gpu" in lower(*matmul_call(format, tokens, shape, Backend("pallas", H100)))


def test_the_ragged_hopper_kernel_lowers_inside_shard_map():
    def local(x, w, sizes):
        return gemm.grouped_matmul(x, w, 7, sizes, swiglu_limit=10.0, fill=1 / 8, backend=Backend("pallas", H100))

    mesh, split = jax.sharding.AbstractMesh((8,), ("expert",), (jax.sharding.AxisType.Auto,)), jax.P("expert")
    fn = jax.shard_map(
        local, mesh=mesh, in_specs=(split, jax.P(None, "expert"), split), out_specs=split, check_vma=False
    )
    w = abstract_weight("mxfp4", 61, 384, 6144, 7168)
    assert "mosaic_gpu" in lower(fn, [Shape((8 * 480, 7168), jnp.bfloat16), w, Shape((384,), jnp.int32)])


@pytest.mark.parametrize(
    ("capability", "format", "tokens"),
    [
        (80, "mxfp4", 80),
        (89, "nvfp4", 80),
        (90, "fp8", 80),
        (100, "mxfp4", 80),
        (120, "fp8", 80),
        (120, "mxfp4", 32768),
    ],
)
def test_the_triton_kernels_compile_within_shared_memory(capability, format, tokens):
    from tests.support.triton_cpu import compile_launches

    fn, args = experts_call(format, tokens, Backend("triton", OTHER_GPUS.get(capability, H100)))
    assert len(compile_launches(fn, *args)) == 4


@pytest.mark.parametrize(("kernel", "gpu"), [("pallas", H100), ("triton", H100), ("triton", RTX_PRO_6000)])
def test_every_shape_has_a_plan(kernel, gpu):
    shapes = [(128, 128), (384, 256), (1536, 7168), (6144, 7168), (7168, 3072), (129280, 4096)]
    for format, rows, (n, k) in itertools.product(("dense", "mxfp4"), (1, 129, 5000), shapes):
        for problem in (Problem(format, rows, 1, n, k), Problem(format, rows, 48, n, k, True, True, 1 / 8)):
            assert planner.unsupported_reason(kernel, problem, planner.plan(kernel, problem, gpu), gpu) is None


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


def test_a_table_comes_before_the_planner(tmp_path):
    problem, config = Problem("fp8", 16, 1, 4096, 4096), Config(12)
    fields = dataclasses.asdict(problem), dataclasses.asdict(config)
    tables.save(tmp_path / "table.json", [tables.Entry(tables.gpu_name(H100), "gemm", "pallas", *fields, 1.0)])
    fn, args = matmul_call("fp8", 16, (4096, 4096), Backend("pallas", H100, tuning_table=str(tmp_path / "table.json")))
    with pytest.raises(ValueError, match="block_rows=12"):
        jax.eval_shape(fn, *args)


def test_the_shipped_configs_can_run():
    for entry in tables.load(tables.SHIPPED).values():
        if entry.op == "gemm":
            assert planner.unsupported_reason(entry.kernel, Problem(**entry.shape), Config(**entry.config), H100) is None
