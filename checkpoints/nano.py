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
    """Returns an untrained nano."""
    rng = np.random.default_rng(seed)
    weights = {}
    for spec in weight_specs(CONFIG):
        values = jnp.asarray(_initial(CONFIG, spec, rng))
        weights[spec.path] = gemm.pack("dense", values) if spec.kind == "matrix" else values
    return Model(make_context(CONFIG, mesh=1, dtype="float32", quantize_cache=True, backend="xla"), weights)


def _initial(config: Config, spec: WeightSpec, rng: np.random.Generator) -> np.ndarray:
    layers = len(spec.layers)
    shape = (layers, *spec.layer_shape)
    name = spec.path.rpartition(".")[2]
    if spec.kind == "embedding":
        return rng.normal(size=spec.layer_shape)
    if spec.kind == "ids":
        shuffled_experts = rng.random((layers, config.vocab_size, config.n_routed_experts)).argsort()
        return shuffled_experts[..., : config.num_experts_per_tok]
    if spec.kind == "matrix" or name == "fn":
        rows, columns = spec.layer_shape
        if spec.experts:
            shape = (layers, spec.experts, rows, columns)
        elif spec.groups:
            shape = (layers, spec.groups, rows // spec.groups, columns)
        gain = 0.3 if spec.path.endswith(_WRITE_TO_STREAMS) else 1
        return rng.normal(0, gain * columns**-0.5, shape)
    if name == "base":  # each stream starts by passing to itself, and they differ only by the noise
        streams = config.hc_mult
        identity = np.concatenate([np.zeros(2 * streams), 4 * np.eye(streams).ravel()])[: shape[1]]
        return identity + rng.normal(0, 0.3, shape)
    if name.endswith("norm"):
        return np.ones(shape)
    return np.full(shape, 0.1 if name == "scale" else 0.0)
