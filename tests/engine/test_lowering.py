"""The real programs at real widths, lowered for H100s. The backend is strict, so an op that falls to XLA raises."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench.step_cases import CONFIGS
from dsv4jax.cache.cache import Capacity
from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import make_context
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.config import FLASH, PRO
from dsv4jax.engine.device import speculation
from dsv4jax.engine.device import step as programs
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import BY_REQUEST, parse_mesh, partition_specs
from pallas_kernels.backend import H100, Backend

jax_triton = pytest.importorskip("jax_triton")


class Shapes(SeededWeights):
    def array(self, stack, layer):
        return jnp.zeros(stack.layer_shape) if stack.kind == "embedding" else np.zeros(stack.layer_shape, np.int8)


def abstract_model(config, mesh):
    setup = make_context(config, mesh, "bfloat16", True, Backend("pallas", H100))
    source = Shapes(config.n_routed_experts, setup.dtype)
    return Model(setup, jax.eval_shape(lambda: assemble(weight_specs(config), source, setup.mesh, setup.dtype)))


def without_the_plugin(*args, name, out_type, **_):
    """Triton's kernels are compiled in their own tests. This reads and writes the same references."""
    refs = [arg for arg in args if isinstance(arg, jax.Ref)]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*out_type, *refs)]
    results = jax.ffi.ffi_call(name, shapes)(*(arg[...] for arg in args if hasattr(arg, "shape")))
    for ref, result in zip(refs, results[len(out_type) :], strict=True):
        ref[...] = result
    return results[: len(out_type)]


def lower(function, *shapes):
    jax.clear_caches()
    with mock.patch.object(jax_triton, "triton_call", without_the_plugin):
        traced = jax.jit(function).trace(*shapes)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    assert "mosaic_gpu" in text and "stablehlo.dot_general" not in text
    return text


def lower_on_each_device(model, program, *input_shape):
    def on_device(model, words):
        state = programs.State.zeros(model.setup, Capacity(128, 8192, 512, 2**20), 4096, model.drafter is not None)
        return program(model, state, words)

    specs = {"in_specs": (partition_specs(model), BY_REQUEST), "out_specs": BY_REQUEST, "check_vma": False}
    return lower(
        jax.shard_map(on_device, mesh=model.setup.mesh, **specs), model, jax.ShapeDtypeStruct(input_shape, np.int32)
    )


@pytest.mark.parametrize(("config", "mesh", "tokens"), [(FLASH, 8, 16), (PRO, "2x4", 4096)], ids=["flash", "pro"])
def test_the_step(config, mesh, tokens):
    text = lower_on_each_device(
        abstract_model(dataclasses.replace(config, num_hidden_layers=4), mesh),
        lambda *inputs: programs.step(*inputs, tokens=tokens)[1],
        parse_mesh(mesh)[0] * (tokens * programs.TOKEN_WORDS + min(tokens, 128) * programs.ROW_WORDS),
    )
    assert "all_to_all" in text and "stablehlo.sort" not in text and "top_k" not in text.replace("indexer_top_k", "")


def test_dsparks_draft():
    model = abstract_model(dataclasses.replace(CONFIGS["dspark"], num_hidden_layers=1, dspark_target_layer_ids=(0,)), 8)
    lower_on_each_device(model, lambda *inputs: speculation.draft(*inputs)[0].drafts.tokens, 8, speculation.DRAFT_WORDS)


def test_a_call_on_whole_sequences():
    model = abstract_model(dataclasses.replace(FLASH, num_hidden_layers=1), 1)
    lower(lambda model: model(np.zeros((1, 9), int)).logits, model)
