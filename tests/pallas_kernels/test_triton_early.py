"""Triton's PTX as the body of a Mosaic kernel. `tests/engine/test_dependent_launch.py` runs the result on a GPU."""

import re

import jax
import jax.numpy as jnp
import pytest
import triton
import triton.language as tl

from pallas_kernels import overlap
from pallas_kernels.backend import H100
from pallas_kernels.triton_launch import launch

pytestmark = pytest.mark.skipif(not overlap.SUPPORTED, reason="needs JAX 0.12")


@triton.jit
def total(x, count, out, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)
        sums += tl.load(x + i, i < count, 0.0)
    tl.store(out, tl.sum(sums))


def test_the_body_takes_its_parameters_from_operands_and_follows_the_wait(monkeypatch):
    from pallas_kernels import triton_early

    bodies = []
    inline_body = triton_early.inline_body
    monkeypatch.setattr(triton_early, "inline_body", lambda *a, **k: bodies.append(inline_body(*a, **k)) or bodies[-1])
    monkeypatch.setattr(overlap, "_register_pass", lambda: None)  # it needs the CUDA plugin

    def op(x):
        return launch(total, x, 777, out=[x[:1]], grid=(1,), gpu=H100, num_warps=2, BLOCK=128)

    with overlap.dependent_launch():
        program = str(jax.make_jaxpr(op)(jnp.zeros(777)))
    assert program.index("griddepcontrol_wait") < program.index("inline_mgpu")
    (body,) = bodies
    assert "ld.param" not in body and re.search(r"mov\.\w32 %r\d+, 777;", body)
    assert set(re.findall(r"(?<!\$)\$\d+", body)) == {"$0", "$1", "$2"}  # shared memory, x and out
    assert "is_spare, thread, 64;" in body
