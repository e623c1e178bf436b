"""What a trainer needs of whole models: first weights, and gradients through the kernels and the scores."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import dsv4jax
from dsv4jax.diagnose.one_rank import one_rank
from pallas_kernels.backend import H100, Backend
from pallas_kernels.gemm import fp8
from tests.pallas_kernels.gemm_support import BF16, abstract_weight
from tests.support.dense import SMALL, dense_model


@pytest.mark.parametrize(("most_bytes", "copies"), [(10**9, 2), pytest.param(0, 1, marks=pytest.mark.extra)])
def test_the_backward_pass_keeps_only_the_residual_streams(most_bytes, copies, monkeypatch):
    """A kernel's write in place must not count as an effect, or its pool would be kept, and never written again."""
    pytest.importorskip("jax_triton")
    monkeypatch.setattr("dsv4jax.model.model._MOST_KEPT_BYTES", most_bytes)
    tokens = 40 + copies  # or the second case would find the first's trace
    config = dataclasses.replace(SMALL, num_hidden_layers=6, compress_ratios=(4, 0) * 3, num_nextn_predict_layers=0)
    model = one_rank(config, 1, Backend("triton", H100), abstract=True)
    graph, params, frozen = nnx.split(model, nnx.Param, ...)

    def kept(params, frozen):
        ids = np.zeros((1, tokens), int)
        return jax.vjp(lambda params: nnx.merge(graph, params, frozen)(ids, kernel_gradients=True).logits, params)[1]

    by_repeat = [x.shape[1:] for x in jax.tree.leaves(jax.eval_shape(kept, params, frozen)) if x.shape[:1] == (3,)]
    others = {(), *(x.shape[1:] for x in jax.tree.leaves(model))}  # the layers' indices, and weights
    residual = [(tokens, 4, 128), (tokens, 128), (tokens, 5, 4)]
    assert sorted(shape for shape in by_repeat if shape not in others) == sorted(copies * residual)


@pytest.mark.extra
def test_an_indexers_loss_trains_the_indexer_alone():
    model = dense_model(num_nextn_predict_layers=0, compress_ratios=(4, 4))
    grads = jax.jit(jax.grad(lambda m: m([range(40)], return_scores=True).index_scores.sum(), allow_int=True))(model)
    paths = {
        jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("attn.long_range.4.").partition(".")[0]
        for path, grad in jax.tree.leaves_with_path(grads)
        if grad.dtype == np.float32 and grad.any()
    }
    assert paths == {"projection", "index_wq_b", "index_compressor"}
    assert not grads.attn.long_range["4"].projection.stack.values[:, : 4 * 128].any()  # attention's own compressor


def test_first_weights_depend_on_the_seed_and_not_on_the_mesh():
    config = dataclasses.replace(SMALL, num_hidden_layers=1, compress_ratios=(0,), num_nextn_predict_layers=0)
    models = [dsv4jax.initialize(config, seed, mesh=mesh) for seed, mesh in ((0, 1), (1, 1), (0, 2))]
    first, other_seed, other_mesh = (jax.tree.leaves(jax.device_get(nnx.state(one, nnx.Param))) for one in models)
    jax.tree.map(np.testing.assert_array_equal, first, other_mesh)
    assert all(a.std() == 0 or (a != b).mean() > 0.9 for a, b in zip(first, other_seed, strict=True) if a.size > 3)
    assert np.asarray(models[0].ffn.w13.stack.values, float).std() == pytest.approx(128**-0.5, rel=0.02)
    with pytest.raises(TypeError, match="takes a Config, not str"):
        dsv4jax.initialize("nano")
    with pytest.raises(ValueError, match="seed must be an integer from 0, not -1"):
        dsv4jax.initialize(config, -1)


def test_the_fp8_kernels_refuse_a_gradient_by_name():
    pytest.importorskip("jax_triton")

    def loss(x, w):
        return fp8.matmul(x, w, 0, block=128, backend=Backend("triton", H100)).sum()

    with pytest.raises(ValueError, match='activations="fp8" have no gradients'):
        jax.eval_shape(jax.grad(loss), np.zeros((512, 128), BF16), abstract_weight("fp8", 1, 128, 128))


@pytest.mark.parametrize("inner", [lambda f: f, pytest.param(jax.grad, marks=pytest.mark.extra)], ids=["1st", "2nd"])
def test_by_default_every_derivative_of_the_kernels_is_the_references(inner, caplog):
    """The H100's kernels cannot run here, so this passes only if the derivative leaves them out."""
    pytest.importorskip("jax_triton")
    config = dataclasses.replace(SMALL, num_hidden_layers=1, compress_ratios=(0,), num_nextn_predict_layers=0)
    embeddings = np.random.default_rng(0).standard_normal((1, 4, config.hidden_size), np.float32)

    def derivative(backend):
        model = one_rank(config, 1, backend)

        def loss(scale):
            return model([[1, 2, 3, 4]], inputs_embeds=embeddings + scale, return_logprobs=True).logprobs.sum()

        return jax.jacfwd(inner(loss))

    # In one program, the two share the code of their fusions.
    both = [derivative(Backend("triton", H100)), derivative("xla")]
    on_kernels, reference = map(float, jax.jit(lambda scale: [each(scale) for each in both])(0.5))
    assert "kernel_gradients=True" in caplog.text
    assert on_kernels == pytest.approx(reference) and on_kernels != 0
