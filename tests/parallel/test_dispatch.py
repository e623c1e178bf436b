"""Dispatch and combine, around experts whose output says which of them ran."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4jax.config import FLASH
from dsv4jax.parallel.dispatch import AllToAllDispatcher
from dsv4jax.parallel.mesh import BY_REQUEST, DEVICES, TENSOR, make_mesh
from dsv4jax.parallel.topology import Topology


@pytest.mark.parametrize("shape", ["8", "2x4", "1x8"])
def test_no_routing_drops_a_token(shape):
    mesh = make_mesh(shape, FLASH)
    topology = Topology(8, expert_slots=2, tp_size=mesh.shape[TENSOR])
    dispatcher = AllToAllDispatcher()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=BY_REQUEST, out_specs=BY_REQUEST, check_vma=False)
    def scale_by_slot_number(x, slots, weights):
        received = dispatcher.dispatch(topology, x, slots=slots, weights=weights)
        numbers = 2 * jax.lax.axis_index(DEVICES) + received.slots + 1
        outputs = received.x * jnp.where(received.slots >= 0, numbers * received.weights, 0).sum(1, keepdims=True)
        return dispatcher.combine(topology, outputs, received)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 4), np.float32)
    weights = rng.random((40, 2), np.float32)
    spread_out = rng.integers(-1, 16, (40, 2))
    all_on_one_device = np.tile([6, 7], (40, 1))
    for slots in (spread_out, all_on_one_device):
        expected = x * ((slots + 1) * weights).sum(1, keepdims=True)
        np.testing.assert_allclose(scale_by_slot_number(x, slots, weights), expected, rtol=1e-5)
