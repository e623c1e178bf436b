"""The shared expert, split over the tensor axis."""

import types

import jax
import numpy as np
import pytest

from dsv4jax.config import FLASH, FLASH_41
from dsv4jax.model import shared_expert
from dsv4jax.model.linear import Linear
from dsv4jax.parallel.mesh import make_mesh
from dsv4jax.parallel.topology import Topology, shared_expert_shares
from pallas_kernels import gemm
from pallas_kernels.backend import Backend
from tests.pallas_kernels.gemm_support import normal


@pytest.mark.parametrize(
    ("channels", "tp_size", "shares"),
    [(FLASH.moe_intermediate_size, 8, 8), (FLASH_41.moe_intermediate_size, 8, 6), (2048, 1, 1), (96, 4, 1)],
)
def test_the_shares_are_equal_whole_blocks(channels, tp_size, shares):
    assert shared_expert_shares(channels, tp_size) == shares


def test_three_devices_of_four_add_up_to_the_output_and_the_gradients_of_one():
    topology = Topology(4, expert_slots=1, tp_size=4)
    setup = types.SimpleNamespace(
        topology=topology, backend=Backend(), swiglu_limit=10.0, activations="bf16", experts_fold=True
    )

    def expert(x, w13, w2, split):
        w13, w2 = (Linear(setup, gemm.pack("dense", w)) for w in (w13, w2))
        assert shared_expert.shares(w13, w2) == 3
        if not split:
            return shared_expert.apply(w13, w2, x, 1)
        return topology.all_reduce(shared_expert.apply(w13, w2, x, 1, shares=3))

    def output_and_gradients(split):
        layer = jax.shard_map(
            lambda *operands: expert(*operands, split),
            mesh=make_mesh("1x4", FLASH),
            in_specs=jax.P(),
            out_specs=jax.P(),
            check_vma=False,
        )
        output, pull_back = jax.vjp(layer, x, w13, w2)
        return output, *pull_back(x)

    shapes = [(5, 16), (2, 768, 16), (2, 16, 384)]
    x, w13, w2 = (normal(seed, *shape, dtype=np.float32) for seed, shape in enumerate(shapes))
    split, whole = jax.jit(lambda: (output_and_gradients(True), output_and_gradients(False)))()
    for got, expected in zip(split, whole, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
