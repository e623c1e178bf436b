"""Float32 master weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dsv4jax
from dsv4jax.model.precision import rounded
from tests.support.dense import dense_model
from tests.support.small import SMALL_NANO


def assert_same(model, other):
    assert jax.tree.structure(model) == jax.tree.structure(other)
    for leaf, expected in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(leaf, expected, strict=True)


def test_masters_are_float32_params_that_round_to_the_model():
    model = dense_model()
    assert rounded(model) is model
    for weight in (model.embed, model.head.weight, model.ffn.w2.weight):
        weight.set_value(jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), weight.get_value()))
    graph, params, frozen = nnx.split(dsv4jax.with_master_weights(model), nnx.Param, ...)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {jnp.dtype("float32")}
    masters = nnx.merge(graph, params, frozen)
    assert_same(rounded(masters), model)
    assert_same(rounded(dsv4jax.add_lora(masters, 2, ["head"])), dsv4jax.add_lora(model, 2, ["head"]))


@pytest.mark.extra
def test_small_updates_add_up_and_reach_the_engine_and_a_save(tmp_path):
    model = dsv4jax.load("nano", random_weights=True, config_overrides=SMALL_NANO, weight_format="dense")
    tokens = np.random.default_rng(0).integers(256, size=(1, 33))
    masters = dsv4jax.with_master_weights(model)
    np.testing.assert_array_equal(masters(tokens).logits, model(tokens).logits)
    graph, params, frozen = nnx.split(masters, nnx.Param, ...)
    optimizer = optax.adamw(1e-5)

    @jax.jit
    def step(params, frozen, state):
        def loss(params):
            logits = nnx.merge(graph, params, frozen)(tokens[:, :-1]).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = jax.device_put(optimizer.init(params), jax.NamedSharding(model.setup.mesh, jax.P()))
    for _ in range(100):
        params, state = step(params, frozen, state)
    trained = nnx.merge(graph, params, frozen)
    assert np.mean(trained.head.stack.values != masters.head.stack.values) > 0.99
    assert np.mean(rounded(trained).head.stack.values != model.head.stack.values) > 0.5

    engine = dsv4jax.Engine(masters, 1, 256, 8)
    engine.update_weights(trained)
    dsv4jax.save(trained, tmp_path)
    for holder in (engine.model, dsv4jax.load(tmp_path)):
        np.testing.assert_array_equal(holder.head.stack.values, rounded(trained).head.stack.values, strict=True)
