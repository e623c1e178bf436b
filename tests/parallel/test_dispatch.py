"""Dispatch and combine, around experts whose output says which of them ran."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4jax
from dsv4jax.config import FLASH
from dsv4jax.parallel.dispatch import DISPATCHERS, AllGatherDispatcher
from dsv4jax.parallel.mesh import BY_REQUEST, DEVICES, TENSOR, make_mesh, partition_specs
from dsv4jax.parallel.topology import Topology
from tests.support.small import SMALL_NANO


@pytest.mark.parametrize("shape", ["8", "2x4", "1x8"])
@pytest.mark.parametrize("exchange", [form for form in DISPATCHERS if form != "pulled"])
@pytest.mark.parametrize("long_step", [False, True])
def test_no_routing_drops_a_token(monkeypatch, exchange, shape, long_step):
    monkeypatch.setattr("dsv4jax.parallel.dispatch._SPARSE_SUM_TOKENS", 1 if long_step else 1024)
    mesh = make_mesh(shape, FLASH)
    topology = Topology(8, expert_slots=2, tp_size=mesh.shape[TENSOR])
    dispatcher = DISPATCHERS[exchange]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=BY_REQUEST, out_specs=BY_REQUEST, check_vma=False)
    def scale_by_slot_number(x, slots, weights):
        received = dispatcher.dispatch(topology, x, slots=slots, weights=weights)
        numbers = 2 * jax.lax.axis_index(DEVICES) + received.slots + 1
        outputs = received.x[:, :4] * jnp.where(received.slots >= 0, numbers * received.weights, 0).sum(
            1, keepdims=True
        )
        if received.visited is not None:  # the experts then leave such rows unwritten
            outputs = jnp.where((received.slots >= 0).any(1, keepdims=True), outputs, jnp.nan)
        return dispatcher.combine(topology, outputs, received)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 4), np.float32)
    weights = rng.random((40, 2), np.float32)
    spread_out = rng.integers(-1, 16, (40, 2))
    all_on_one_device = np.tile([6, 7], (40, 1))
    for slots in (spread_out, all_on_one_device):
        expected = x * ((slots + 1) * weights).sum(1, keepdims=True)
        np.testing.assert_allclose(scale_by_slot_number(x, slots, weights), expected, rtol=1e-5)
    if long_step and exchange == "all_gather":  # its sum has a derivative rule of its own
        (d_x,) = jax.vjp(lambda x: scale_by_slot_number(x, spread_out, weights), x)[1](x)
        np.testing.assert_allclose(d_x, x * ((spread_out + 1) * weights).sum(1, keepdims=True), rtol=1e-5)


def test_choices_travel_inside_bfloat16_rows_without_loss():
    mesh = make_mesh(2, FLASH)
    topology = Topology(2, expert_slots=1000)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=BY_REQUEST, out_specs=BY_REQUEST, check_vma=False)
    def dispatch(x, slots, weights):
        received = AllGatherDispatcher().dispatch(topology, x, slots=slots, weights=weights)
        return received.slots, received.weights

    rng = np.random.default_rng(0)
    x = np.full((200, 8), np.nan, jnp.bfloat16)  # as padding may be
    slots = rng.integers(-1, 2000, (200, 6))
    weights = np.exp(rng.uniform(-30, 3, (200, 6))).astype(np.float32)
    got_slots, got_weights = dispatch(x, slots, weights)
    np.testing.assert_array_equal(got_weights, np.tile(weights, (2, 1)))
    np.testing.assert_array_equal(got_slots[:200], np.where(slots < 1000, slots, -1))
    np.testing.assert_array_equal(got_slots[200:], np.where(slots >= 1000, slots - 1000, -1))


def test_one_pass_holds_twice_an_even_share_and_a_short_step_takes_only_one():
    def passes(devices, tokens):
        return DISPATCHERS["ring"].passes(Topology(devices, 256 // devices), devices * tokens * 6)

    assert [passes(8, tokens) for tokens in (1, 1056, 2080, 4096)] == [1, 1, 2, 4]
    assert [passes(devices, 2**15) for devices in (1, 2, 4, 32)] == [1, 1, 2, 4]


def test_an_unknown_form_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match="one of all_gather, ring, pulled, not 'pushed'"):
        dsv4jax.load("nano", exchange="pushed")


@pytest.mark.parametrize("exchange", ["ring", pytest.param("all_gather", marks=pytest.mark.extra)])
def test_a_layer_has_the_same_outputs_and_gradients_in_every_form(exchange, monkeypatch):
    """Every token chooses the first device's experts, so that device's rows overflow into the second pass."""
    overrides = SMALL_NANO | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}

    def run(exchange):
        model = dsv4jax.load("nano", 4, "float32", random_weights=True, config_overrides=overrides, exchange=exchange)
        assert model.setup.dispatcher is DISPATCHERS[exchange]
        x = np.random.default_rng(0).standard_normal((20, model.config.hidden_size), np.float32)
        given = np.tile(np.arange(model.config.num_experts_per_tok), (20, 1))
        specs = (partition_specs(model), BY_REQUEST, BY_REQUEST)

        @jax.shard_map(mesh=model.setup.mesh, in_specs=specs, out_specs=BY_REQUEST, check_vma=False)
        def layer(model, x, given):
            return model.ffn(x, jnp.zeros(len(x), jnp.int32), 0, given=given)[0]

        @jax.jit
        def output_and_gradient(model, x):
            output, pull_back = jax.vjp(lambda x: layer(model, x, given), x)
            return jnp.stack([output, *pull_back(x)])

        return output_and_gradient(model, x)

    expected = run("all_gather")  # in one pass
    monkeypatch.setitem(DISPATCHERS, exchange, dataclasses.replace(DISPATCHERS[exchange], rows_in_one_pass=1))
    np.testing.assert_allclose(run(exchange), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.extra
@pytest.mark.parametrize(
    ("name", "mesh", "exchange", "dtype"),
    [
        ("tiny", "2x4", "all_gather", "float32"),
        ("v41-tiny", 8, "ring", "float32"),
        ("tiny", 8, "ring", "bfloat16"),
    ],
)
def test_a_whole_model_gives_the_golden_logits(golden, name, mesh, exchange, dtype, monkeypatch):
    monkeypatch.setitem(DISPATCHERS, exchange, dataclasses.replace(DISPATCHERS[exchange], rows_in_one_pass=1))
    case = golden(name)
    quantized = dtype == "bfloat16"
    model = dsv4jax.load(case.folder, mesh, dtype, quantized, "xla", drafter=False, exchange=exchange)
    errors = case.errors(np.asarray(model(case.tokens[None]).logits[0]), quantized)
    assert np.median(errors) <= 1.5 * case.drift if quantized else errors.max() < 1e-4
