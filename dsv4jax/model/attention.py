"""Latent attention, in which one vector for each token is both the key and the value of every head."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from dsv4jax.cache.cache import Cache
from dsv4jax.config.layers import LayerSpec
from dsv4jax.model.compressed_attention import CompressedAttention
from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.model.indexer import Selection, with_width
from dsv4jax.model.linear import Linear
from dsv4jax.model.metadata import AttentionMetadata
from dsv4jax.model.scores import attention_weights
from dsv4jax.model.shared_attention import SharedAttention
from dsv4jax.model.stack import LayerIndex
from pallas_kernels.attention import Keys, sparse_attention
from pallas_kernels.latent import store_and_quantize_latents, store_latents
from pallas_kernels.pools import LatentPool, Layer
from pallas_kernels.rotary import Rotation


class Attention(nnx.Module):
    """The attention of every layer. With a tensor axis, each device holds some of the heads."""

    def __init__(self, setup: ModelContext, weights: Weights):
        self.setup = setup
        self.wq_a_wkv = Linear(setup, weights["attn.wq_a_wkv"])
        self.q_norm = nnx.Param(weights["attn.q_norm"])
        self.kv_norm = nnx.Param(weights["attn.kv_norm"])
        self.wq_b = Linear(setup, weights["attn.wq_b"])
        self.attn_sink = nnx.Param(weights["attn.attn_sink"])
        self.wo_a = Linear(setup, weights["attn.wo_a"])
        self.wo_b = Linear(setup, weights["attn.wo_b"])
        groups = setup.config.cache_groups
        module = SharedAttention if setup.config.architecture.shares_caches else CompressedAttention
        self.long_range = nnx.Dict({str(ratio): module(setup, weights, group) for ratio, group in groups.items()})

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        cache: Cache,
        *,
        meta: AttentionMetadata,
        spec: LayerSpec,
        index: LayerIndex,
        selected_rows: Int32[Array, "tokens entries"] | None = None,
        shared: Selection | None = None,
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], Cache, Selection | None]:
        """Writes the tokens' keys to the cache, and attends to the sliding window and any compressed entries.

        Args:
            x: The normalised input.
            cache: The KV cache.
            meta: The step's metadata.
            spec: What kind of layer this is.
            index: Where its weights and caches lie in their stacks.
            selected_rows: The rows of the compressed pool to read, in place of the indexer's choice.
            shared: The latest selection, in a model whose layers share it.
            quantized: As in `Linear`.

        Returns:
            The output, the new cache, and the entries that were read if they are a selection.
        """
        config = self.setup.config
        tokens = len(x)
        chex.assert_shape(x, (tokens, config.hidden_size))
        rotation = meta.rotation if spec.rope == "plain" else meta.compressed[spec.ratio].rotation

        with jax.named_scope("qkv"):
            query_latent, window, quantized_latent = self.write_keys(
                x, cache.window, rotation=rotation, layer=index.layer, rows=meta.window_writes, quantized=quantized
            )
            queries = self.wq_b(query_latent, index.layer, quantized=quantized_latent).reshape(
                tokens, -1, config.head_dim
            )
        chex.assert_axis_dimension(queries, 1, config.num_attention_heads // self.setup.topology.tp_size)
        cache = dataclasses.replace(cache, window=window)

        indexer_input = x
        if spec.has_compressor:
            with jax.named_scope("compressor"):
                group_cache, indexer_input = self.long_range[str(spec.ratio)].write(
                    x, cache.compressed[spec.ratio], meta=meta, index=index
                )
            cache = dataclasses.replace(cache, compressed=cache.compressed | {spec.ratio: group_cache})
        if meta.exchange is not None:
            cache = meta.exchange.share_keys(cache, spec, index)

        compressed_keys = None
        selection = None
        schedule = None
        if spec.is_compressed:
            group_meta = meta.compressed[spec.ratio]
            schedule = group_meta.schedule
            group_cache = cache.compressed[spec.ratio]
            selection = self.long_range[str(spec.ratio)].select(
                indexer_input,
                query_latent,
                group_cache,
                meta=group_meta,
                spec=spec,
                index=index,
                shared=shared,
                quantized=quantized_latent,
            )
            if selected_rows is not None:
                selection = selection._replace(rows=selected_rows)
            rows = with_width(selection.rows, group_meta.max_entries)
            compressed_keys = Keys(pool=group_cache.entries, layer=index.cache, indices=rows, counts=group_meta.counts)

        with jax.named_scope("attention"):
            window_keys = Keys(
                pool=cache.window, layer=index.layer, indices=meta.window_reads, counts=meta.window_counts
            )
            heads = sparse_attention(
                queries,
                window_keys,
                compressed_keys,
                self.attn_sink[...],
                rotation=rotation,
                normalize_q=config.architecture.normalizes_queries,
                eps=config.rms_norm_eps,
                backend=self.setup.backend,
                schedule=schedule,
            )
        if meta.keeps_scores and spec.has_indexer:
            assert selection is not None and compressed_keys is not None
            detached = jax.lax.stop_gradient((x, query_latent))  # an indexer's loss trains the indexer alone
            scores = self.long_range[str(spec.ratio)].score(*detached, group_cache, rows=rows, meta=meta, index=index)
            sinks = self.attn_sink[index.layer]
            weights = attention_weights(
                self.setup, queries, window=window_keys, compressed=compressed_keys, sinks=sinks, rotation=rotation
            )
            selection = selection._replace(scores=jnp.stack([scores, weights], axis=-1))
        with jax.named_scope("attention_output"):
            output = self._project_output(heads, index.layer).astype(x.dtype)
        return output, cache, selection if spec.is_sparse else None

    def write_keys(
        self,
        x: Float[Array, "tokens hidden"],
        window: LatentPool,
        *,
        rotation: Rotation,
        layer: Layer,
        rows: Int32[Array, "tokens"],
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> tuple[Float[Array, "tokens rank"], LatentPool, Float[Array, "tokens words"] | None]:
        """Writes each token's key to its row of the window pool.

        Returns:
            The query latents, the new pool, and the latents in FP8 if the step and the kernel round them.
        """
        chex.assert_shape(rows, (len(x),))
        setup = self.setup
        projected = self.wq_a_wkv(x, layer, quantized=quantized)
        operands = (projected, self.q_norm[...], self.kv_norm[...], rotation, window, layer, rows)
        if self.wq_b.fp8_block(len(x)):
            return store_and_quantize_latents(*operands, eps=setup.config.rms_norm_eps, backend=setup.backend)
        return *store_latents(*operands, eps=setup.config.rms_norm_eps, backend=setup.backend), None

    def _project_output(self, heads: Float[Array, "tokens heads width"], layer: Layer) -> Float[Array, "tokens hidden"]:
        """Projects each group of heads to a low rank, and then all groups together to the hidden size."""
        topology = self.setup.topology
        tokens = len(heads)
        local_groups = self.setup.config.o_groups // topology.tp_size
        low_rank = self.wo_a(heads.reshape(tokens, local_groups, -1), layer)
        # The partial sums of a tensor axis stay in float32 until they have been added.
        dtype = jnp.float32 if topology.tp_size > 1 else None
        return topology.all_reduce(self.wo_b(low_rank.reshape(tokens, -1), layer, dtype=dtype))
