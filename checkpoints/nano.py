"""nano as it is trained: the model and an MTP layer in float32, and their export in the release's format."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float32
from tokenizers import Tokenizer

from checkpoints.forward import Tokens, Trace, forward
from dsv4jax.checkpoint import export
from dsv4jax.checkpoint.folder import new_checkpoint
from dsv4jax.checkpoint.layout import Stack, stacks
from dsv4jax.checkpoint.load import make_setup
from dsv4jax.checkpoint.quantize import Requantized, quantize
from dsv4jax.checkpoint.resident import ResidentWeights
from dsv4jax.config import Config
from dsv4jax.model.mhc import spread
from dsv4jax.model.model import Model
from pallas_kernels import gemm
from pallas_kernels.rotary import norm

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
)
_BF16 = jnp.dtype(jnp.bfloat16)
_WRITE_TO_STREAMS = ("attn.wo_b", "ffn.w2", "ffn.shared_w2", "head")


class Nano(nnx.Module):
    def __init__(self, seed: int):
        rng, hidden = np.random.default_rng(seed), CONFIG.hidden_size
        self.model = _new_model(CONFIG, rng)
        # An MTP layer has the weights of a one-layer model, less the embedding and the head, which it borrows.
        one_layer = {"num_hidden_layers": 1, "compress_ratios": (0,), "num_hash_layers": 0, "vocab_size": 1}
        self.mtp = _new_model(CONFIG.override(one_layer), rng)
        self.projections = nnx.Param(jnp.array(rng.normal(0, (2 * hidden) ** -0.5, (2, hidden, hidden))))  # e, h
        self.norms = nnx.Param(jnp.ones((2, hidden)))

    def __call__(self, tokens: Tokens, dtype: DTypeLike) -> tuple[Trace, Trace]:
        """The model's pass, which predicts the next token, and the MTP layer's, which predicts the one after."""
        embed, eps = self.model.embed[...].astype(dtype), CONFIG.rms_norm_eps
        main = forward(self.model, spread(embed[tokens.ids.ravel()], CONFIG.hc_mult), tokens)
        inputs = embed[jnp.roll(tokens.ids, -1, 1).ravel()], main.residual.streams
        e, h = (norm(x, self.norms[i], eps) @ self.projections[i].T.astype(dtype) for i, x in enumerate(inputs))
        # Nothing is pending: the branch has weight 0, and each stream passes to itself.
        unmixed = jnp.broadcast_to(jnp.eye(CONFIG.hc_mult + 1, CONFIG.hc_mult, -1), main.residual.mixing.shape)
        return main, forward(self.mtp, main.residual._replace(streams=h + e[:, None], mixing=unmixed), tokens)

    def logits(self, trace: Trace) -> Float32[Array, "tokens vocabulary"]:
        return self.model.logits(trace.residual.branch)

    def save(self, folder: Path, tokenizer: Tokenizer, format: gemm.Format) -> None:
        weights = list(stacks(CONFIG))
        source = Requantized(ResidentWeights(self.model), weights, format, _BF16)
        drafter = {"num_nextn_predict_layers": 1, "compress_ratios": [*CONFIG.ratios, 0], "torch_dtype": "bfloat16"}
        with new_checkpoint(folder, CONFIG.to_json() | export.config_fields(weights, source) | drafter, tokenizer):
            tensors = itertools.chain(export.release_tensors(weights, source, self.model.setup.mesh), self._mtp(format))
            export.write_shards(folder, map(_as_released, tensors))

    def _mtp(self, format: gemm.Format) -> Iterator[export.Named]:
        weights = [stack for stack in stacks(self.mtp.config) if stack.path not in ("embed", "head")]
        source = Requantized(ResidentWeights(self.mtp), weights, format, _BF16)
        for name, values in export.release_tensors(weights, source, self.mtp.setup.mesh):
            yield f"mtp.0.{name.removeprefix('layers.0.')}", values
        for index, letter in enumerate("eh"):
            yield f"mtp.0.{letter}norm.weight", np.asarray(self.norms[index])
            if format == "dense":
                yield f"mtp.0.{letter}_proj.weight", np.asarray(self.projections[index])
            else:
                codes, scales = map(np.asarray, quantize(self.projections[index], "fp8"))
                yield f"mtp.0.{letter}_proj.weight", codes.view(jnp.float8_e4m3fn)
                yield f"mtp.0.{letter}_proj.scale", scales.astype(jnp.float8_e8m0fnu)


def _as_released(tensor: export.Named) -> export.Named:
    name, values = tensor
    return name, values.astype(_BF16) if name.endswith(".weight") and values.dtype == np.float32 else values


def _new_model(config: Config, rng: np.random.Generator) -> Model:
    setup = make_setup(config, 1, "float32", True, "xla")
    weights = {}
    for stack in stacks(config):
        values = jnp.asarray(_initial(config, stack, rng))
        weights[stack.path] = gemm.pack("dense", values) if stack.kind == "matrix" else values
    return Model(setup, weights)


def _initial(config: Config, stack: Stack, rng: np.random.Generator) -> np.ndarray:
    shape, name, n = (len(stack.layers), *stack.layer_shape), stack.path.rpartition(".")[2], config.hc_mult
    if stack.kind == "embedding":
        return rng.normal(size=stack.layer_shape)
    if stack.kind == "ids":
        return rng.random((*shape[:2], config.n_routed_experts)).argsort()[..., : shape[2]]
    if stack.kind == "matrix" or name == "fn":
        if stack.experts or stack.groups:
            shape = (shape[0], stack.experts or stack.groups, shape[1] // (stack.groups or 1), shape[2])
        return rng.normal(0, (0.3 if stack.path in _WRITE_TO_STREAMS else 1) * shape[-1] ** -0.5, shape)
    if name == "base":  # streams start by passing to themselves, and differ only by the noise
        identity = np.concatenate([np.zeros(2 * n), 4 * np.eye(n).ravel()])[: shape[1]]
        return identity + rng.normal(0, 0.3, shape)
    return np.full(shape, 1.0 if name.endswith("norm") else 0.1 if name == "scale" else 0.0)
