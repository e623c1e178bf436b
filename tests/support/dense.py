"""Small models with random dense weights, made on the host so that building one compiles nothing."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import make_context
from dsv4jax.config import Config
from dsv4jax.model.model import Model
from pallas_kernels import gemm

SMALL = Config(
    vocab_size=128,
    hidden_size=128,
    num_hidden_layers=2,
    compress_ratios=(4, 128),
    num_attention_heads=4,
    head_dim=128,
    q_lora_rank=128,
    o_groups=2,
    o_lora_rank=128,
    index_n_heads=16,
    index_topk=8,
    n_routed_experts=4,
    num_experts_per_tok=2,
    num_hash_layers=1,
    moe_intermediate_size=128,
    hc_sinkhorn_iters=3,
    num_nextn_predict_layers=1,
)


def dense_model(mesh=1, backend="xla", **changes):
    config = dataclasses.replace(SMALL, **changes)
    rng = np.random.default_rng(0)
    weights = {}
    for spec in weight_specs(config):
        shape = (len(spec.layers), *spec.layer_shape)
        if spec.kind == "embedding":
            values = rng.standard_normal(spec.layer_shape, np.float32)
        elif spec.kind == "ids":
            values = rng.random((*shape[:2], config.n_routed_experts)).argsort()[..., : shape[2]].astype(np.int32)
        elif spec.kind == "matrix" or spec.path.endswith(".fn"):
            if spec.experts or spec.groups:
                shape = (shape[0], spec.experts or spec.groups, shape[1] // (spec.groups or 1), shape[2])
            values = rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        else:
            values = rng.standard_normal(shape, np.float32) / 2 + spec.path.endswith("norm")
        weights[spec.path] = gemm.pack("dense", jnp.asarray(values)) if spec.kind == "matrix" else jnp.asarray(values)
    return Model(make_context(config, mesh, "float32", False, backend), weights)
