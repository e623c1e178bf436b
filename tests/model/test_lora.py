"""LoRA adapters: their arithmetic, their merge into a save, and their targets."""

import jax
import numpy as np
import pytest
from flax import nnx

import dsv4jax
from tests.support.dense import dense_model


def test_adapters_start_at_zero_and_a_save_merges_them(golden, tmp_path):
    base = dsv4jax.load(
        golden("tiny-fp8").folder, 2, "float32", False, "xla", config_overrides={"num_hidden_layers": 2}
    )
    model, rng = dsv4jax.add_lora(base, 2, ["attn.wo_a", "ffn.shared_w13"], alpha=6), np.random.default_rng(0)
    assert not nnx.state(base, nnx.LoRAParam) and model.ffn.w2.stack.values is base.ffn.w2.stack.values
    heads, x = rng.standard_normal((3, 8, 128), np.float32), rng.standard_normal((3, 256), np.float32)

    @jax.jit
    def products(wo_a, w13):
        return wo_a(heads, 1), w13(x, 1, swiglu_limit=1.5)

    def run(model):
        return np.concatenate([np.ravel(y) for y in products(model.attn.wo_a, model.ffn.shared_w13)])

    np.testing.assert_allclose(run(model), run(base), atol=1e-5)
    for linear in (model.attn.wo_a, model.ffn.shared_w13):
        linear.lora_b[...] = rng.standard_normal(linear.lora_b.shape, np.float32)
    dsv4jax.save(model, tmp_path, "safetensors")
    merged = dsv4jax.load(tmp_path, 2, "float32", False, "xla")
    assert (merged.attn.wo_a.stack.format, merged.attn.wo_b.stack.format) == ("dense", "fp8")
    np.testing.assert_allclose(run(merged), run(model), atol=1e-4)
    assert np.abs(run(model) - run(base)).max() > 1
    wo_a = model.attn.wo_a
    update = np.einsum("tgk,grk,gnr->tgn", heads, np.asarray(wo_a.lora_a[...])[1], np.asarray(wo_a.lora_b[...])[1])
    np.testing.assert_allclose((run(model) - run(base))[: update.size], 6 / 2 * update.ravel(), atol=1e-3)


@pytest.fixture(scope="module")
def with_drafter():
    return dense_model()


@pytest.mark.parametrize("targets", [["attn.wq"], "head", [], [["head"]]])
def test_a_wrong_target_lists_the_right_ones(with_drafter, targets):
    with pytest.raises(ValueError, match=r"a list from attn\.long_range\.128\.projection, .*, head, not") as error:
        dsv4jax.add_lora(with_drafter, 2, targets)
    assert "drafter.ffn.shared_w2" in str(error.value) and "ffn.w" not in str(error.value)


@pytest.mark.parametrize("target", ["ffn.w13", "ffn.w2", "drafter.ffn.w13", "drafter.ffn.w2"])
def test_routed_experts_are_refused(with_drafter, target):
    with pytest.raises(ValueError, match=rf"routed experts \({target}\) take no adapters"):
        dsv4jax.add_lora(with_drafter, 2, ["head", target])


@pytest.mark.parametrize("alpha", [0, -1, float("nan"), "16"])
def test_a_wrong_alpha_is_refused(with_drafter, alpha):
    with pytest.raises(ValueError, match="alpha must be a positive number"):
        dsv4jax.add_lora(with_drafter, 2, alpha=alpha)
