"""Every gradient of a small model on the kernels, against the reference in float32; and faults that this must catch."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import pytest

from dsv4jax.model import moe
from pallas_kernels.derivatives import differentiable
from tests.pallas_kernels.gemm_support import ON_GPU, kernels
from tests.support import replay
from tests.support.gradients import (
    TOLERANCE,
    assert_close,
    batch,
    by_path,
    exact,
    gradient_program,
    gradients,
    moved,
    one_layer_gradients,
    relative_errors,
    small_model,
)

BACKENDS = [pytest.param("pallas", marks=pytest.mark.gpu), pytest.param("triton", marks=pytest.mark.extra)]
NARROW = {"head_dim": 128, "n_routed_experts": 4, "num_experts_per_tok": 2, "index_topk": 4}  # for the interpreter
# The op and the operand whose gradient a fault makes a tenth too small.
FAULTS = {
    "attention's window": ("attention", lambda q, keys, *_: keys[0].pool.shadow),
    "attention's entries": ("attention", lambda q, keys, *_: keys[1].pool.shadow),
    "attention's sinks": ("attention", lambda q, keys, sinks, *_: sinks),
    "a GEMM's inputs": ("gemm", lambda x, *_: x),
    "the router's weights": ("experts", lambda x, choices, *_: choices),
    "the mixing weights": ("mhc", lambda streams, branch, mixing, *_: mixing),
    "the compressor's inputs": ("compressor", lambda projected, *_: projected),
}


@functools.cache
def case(name):
    """Returns a model, its inputs, and the reference's tape and gradients."""
    model = small_model(name, **({} if ON_GPU else NARROW))
    inputs = batch(model.config, rows=1, length=320 if ON_GPU else 24)
    with replay.recording() as tape:
        expected = gradients(exact(model), inputs, scores=True)
    return model, inputs, tape, expected


@contextlib.contextmanager
def switchable_faults():
    """Plants every fault in the rules. Each is on only while its name is in the set that this gives."""
    switched_on = set()

    def with_faults(op, kernel, backward):
        def faulty(*args):
            grads = backward(*args)
            for name, (faulty_op, pick) in FAULTS.items():
                if faulty_op == op:
                    grads = damage(name, grads, pick(*grads))
            return grads

        return differentiable(kernel, faulty)

    def damage(name, grads, target):
        def on_host(x):
            return (0.9 * x).astype(x.dtype) if name in switched_on else x

        return jax.tree.map(lambda x: jax.pure_callback(on_host, x, x) if x is target else x, grads)

    with contextlib.ExitStack() as stack:
        for op in {op for op, _ in FAULTS.values()}:
            stack.enter_context(mock.patch(f"pallas_kernels.{op}.differentiable", functools.partial(with_faults, op)))
        yield switched_on


def remembered_launches():
    """Returns a context in which the interpreter runs no launch twice. Most are the same whatever the fault."""
    from tests.support import triton_cpu

    run_grid = triton_cpu.run_grid
    results = {}

    def run_once(kernel, args, grid, constants):
        arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
        contents = [hash(arg.tobytes()) if isinstance(arg, np.ndarray) else arg for arg in args]
        key = (kernel.__name__, repr(constants), *contents)
        if key not in results:
            run_grid(kernel, args, grid, constants)
            results[key] = [array.copy() for array in arrays]
        for array, result in zip(arrays, results[key], strict=True):
            array[...] = result

    return mock.patch.object(triton_cpu, "run_grid", run_once)


@pytest.mark.parametrize("name", ["flash", "flash-4.1"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_kernels_give_the_references_gradients(name, backend):
    model, inputs, tape, expected = case(name)
    with kernels(backend) as resolved, replay.replaying(tape):
        got = gradients(moved(model, 1, resolved), inputs, scores=True)
    assert_close(got, expected)
    assert all(got[path].any() for path in got if "bias" not in path and (ON_GPU or ".128." not in path))


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_pass_around_the_rows_that_the_router_packs(backend):
    sizes = {"rows": 2} if ON_GPU else {"rows": 1, "length": 24, **NARROW}
    with kernels(backend) as resolved, mock.patch.object(moe, "route_and_pack", wraps=moe.route_and_pack) as packing:
        got = one_layer_gradients(lambda model: moved(model, 1, resolved), **sizes)
    packing.assert_called()
    assert_close(got, one_layer_gradients(exact, **sizes))


@pytest.mark.extra
def test_that_check_catches_a_rule_that_is_a_tenth_wrong():
    model, inputs, tape, expected = case("flash-4.1")
    worst = {}
    with (
        kernels("triton") as resolved,
        remembered_launches(),
        replay.replaying(tape),
        switchable_faults() as switched_on,
    ):
        program, arguments = gradient_program(moved(model, 1, resolved), inputs, scores=True)
        for fault in (None, *FAULTS):
            switched_on.clear()
            switched_on.add(fault)
            errors = relative_errors(by_path(program(*arguments)), expected)
            worst[fault] = max(errors.values())
            print(f"{fault}: a median error of {np.median([*errors.values()]):.4f}; the worst: {[*errors.items()][:2]}")
    assert worst.pop(None) < TOLERANCE < min(worst.values())
