"""nano's shape, and its weights before training: dense, in float32."""

import jax.numpy as jnp
import numpy as np

from dsv4jax.checkpoint.layout import WeightSpec, weight_specs
from dsv4jax.checkpoint.load import make_context
from dsv4jax.config import Config
from dsv4jax.model.model import Model
from pallas_kernels import gemm

# Four windows reach back 508 tokens, so only compressed entries can carry a fact over 600.
CONFIG = Config(
    vocab_size=1024,
    hidden_size=256,
    num_hidden_layers=4,
    compress_ratios=(0, 0, 4, 128),
    num_attention_heads=8,
    head_dim=128,
    q_lora_rank=128,
    o_groups=8,
    o_lora_rank=128,
    index_n_heads=16,
    index_topk=32,
    n_routed_experts=16,
    num_experts_per_tok=2,
    num_hash_layers=1,
    moe_intermediate_size=128,
    hc_sinkhorn_iters=3,
    max_position_embeddings=8192,
    num_nextn_predict_layers=1,
)
_WRITE_TO_STREAMS = ("attn.wo_b", "ffn.w2", "ffn.shared_w2", "head")


def new_model(seed: int) -> Model:
    rng, weights = np.random.default_rng(seed), {}
    for stack in weight_specs(CONFIG):
        values = jnp.asarray(_initial(CONFIG, stack, rng))
        weights[stack.path] = gemm.pack("dense", values) if stack.kind == "matrix" else values
    return Model(make_context(CONFIG, 1, "float32", True, "xla"), weights)


def _initial(config: Config, stack: WeightSpec, rng: np.random.Generator) -> np.ndarray:
    shape, name, n = (len(stack.layers), *stack.layer_shape), stack.path.rpartition(".")[2], config.hc_mult
    if stack.kind == "embedding":
        return rng.normal(size=stack.layer_shape)
    if stack.kind == "ids":
        return rng.random((*shape[:2], config.n_routed_experts)).argsort()[..., : shape[2]]
    if stack.kind == "matrix" or name == "fn":
        if stack.experts or stack.groups:
            shape = (shape[0], stack.experts or stack.groups, shape[1] // (stack.groups or 1), shape[2])
        return rng.normal(0, (0.3 if stack.path.endswith(_WRITE_TO_STREAMS) else 1) * shape[-1] ** -0.5, shape)
    if name == "base":  # streams start by passing to themselves, and differ only by the noise
        identity = np.concatenate([np.zeros(2 * n), 4 * np.eye(n).ravel()])[: shape[1]]
        return identity + rng.normal(0, 0.3, shape)
    return np.full(shape, 1.0 if name.endswith("norm") else 0.1 if name == "scale" else 0.0)
