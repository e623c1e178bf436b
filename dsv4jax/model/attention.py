"""Latent attention: one vector per token is the key and the value of every head."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from dsv4jax.cache.batch import AttentionMetadata
from dsv4jax.cache.cache import Cache
from dsv4jax.model.compressor import CompressedAttention
from dsv4jax.model.parts import Linear, ModelContext, Weights
from pallas_kernels.attention import Keys, sparse_attention
from pallas_kernels.latent import store_latents
from pallas_kernels.pools import LatentPool, Layer
from pallas_kernels.rotary import Rotation


class Attention(nnx.Module):
    def __init__(self, setup: ModelContext, weights: Weights):
        self.setup = setup
        self.wq_a_wkv = Linear(setup, weights["attn.wq_a_wkv"])
        self.q_norm = nnx.Param(weights["attn.q_norm"])
        self.kv_norm = nnx.Param(weights["attn.kv_norm"])
        self.wq_b = Linear(setup, weights["attn.wq_b"])
        self.attn_sink = nnx.Param(weights["attn.attn_sink"])
        self.wo_a = Linear(setup, weights["attn.wo_a"])
        self.wo_b = Linear(setup, weights["attn.wo_b"])
        self.long_range = nnx.Dict(
            {str(r): CompressedAttention(setup, weights, r) for r in setup.config.compressed_layers}
        )

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        at: AttentionMetadata,
        cache: Cache,
        ratio: int,
        layer: Layer,
        nth: Layer,
        rows: Int32[Array, "tokens entries"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], Cache, Int32[Array, "tokens entries"] | None]:
        """`layer` is the `nth` of its `ratio`. Also returns the compressed rows that it read: `rows`, if given."""
        config, backend, tokens = self.setup.config, self.setup.backend, len(x)
        rotation = at.compressed[ratio].rotation if ratio else at.rotation
        with jax.named_scope("qkv"):
            query_latent, window = self.store(x, rotation, cache.window, layer, at.window_writes)
            q = self.wq_b(query_latent, layer).reshape(tokens, -1, config.head_dim)
        far, pools = None, dict(cache.compressed)
        if ratio:
            far, pools[ratio] = self.long_range[str(ratio)](x, query_latent, at.compressed[ratio], pools[ratio], nth)
            far = far if rows is None else dataclasses.replace(far, indices=rows)
        with jax.named_scope("attention"):
            near = Keys(window, layer, at.window_reads, at.window_counts)
            heads = sparse_attention(
                q,
                near,
                far,
                self.attn_sink[...],
                rotation=rotation,
                eps=config.rms_norm_eps,
                backend=backend,
                schedule=at.compressed[ratio].schedule if ratio else None,
            )
        with jax.named_scope("attention_output"):
            topology = self.setup.topology
            grouped = self.wo_a(heads.reshape(tokens, config.o_groups // topology.tp_size, -1), layer)
            part = self.wo_b(grouped.reshape(tokens, -1), layer, dtype=jnp.float32 if topology.tp_size > 1 else None)
            y = topology.all_reduce(part).astype(x.dtype)
        return y, dataclasses.replace(cache, window=window, compressed=pools), far.indices if far else None

    def store(
        self,
        x: Float[Array, "tokens hidden"],
        rotation: Rotation,
        window: LatentPool,
        layer: Layer,
        rows: Int32[Array, "tokens"],
    ) -> tuple[Float[Array, "tokens rank"], LatentPool]:
        """Writes each token's key to its row of the window, and returns the query latents too."""
        projected, gains = self.wq_a_wkv(x, layer), (self.q_norm[...], self.kv_norm[...])
        eps, backend = self.setup.config.rms_norm_eps, self.setup.backend
        return store_latents(projected, *gains, rotation, window, layer, rows, eps=eps, backend=backend)
