"""The compressors of the layers of one ratio, with the indexer if they have one."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from dsv4jax.cache.batch import CompressedMetadata
from dsv4jax.cache.cache import Compressed
from dsv4jax.config import SPARSE_RATIO
from dsv4jax.model.parts import Linear, ModelContext, Weights
from pallas_kernels.attention import Keys
from pallas_kernels.compressor import Groups, compress
from pallas_kernels.indexer import select_entries
from pallas_kernels.pools import Layer, Pool


class Compressor(nnx.Module):
    """Pools groups of tokens into entries, from its own columns of the layer's projection."""

    def __init__(self, setup: ModelContext, weights: Weights, path: str, first_column: int):
        self.setup, self.first_column = setup, first_column
        self.ape = nnx.Param(weights[f"{path}.ape"])
        self.norm = nnx.Param(weights[f"{path}.norm"])

    def __call__[P: Pool](
        self,
        projected: Float32[Array, "tokens columns"],
        state: Float32[Array, "layers rows columns"],
        groups: Groups,
        pool: P,
        layer: Layer,
    ) -> tuple[P, Float32[Array, "layers rows columns"]]:
        return compress(
            projected,
            state,
            groups,
            self.ape[...],
            self.norm[...],
            pool,
            layer,
            first_column=self.first_column,
            dtype=self.setup.dtype,
            eps=self.setup.config.rms_norm_eps,
            backend=self.setup.backend,
        )


class CompressedAttention(nnx.Module):
    """Keeps the compressed entries up to date, and says which of them each token reads."""

    def __init__(self, setup: ModelContext, weights: Weights, ratio: int):
        self.setup, self.ratio, path = setup, ratio, f"attn.long_range.{ratio}"
        # Values and gates of the compressor, the same for the indexer's, then the indexer's head weights.
        self.projection = Linear(setup, weights[f"{path}.projection"])
        self.compressor = Compressor(setup, weights, f"{path}.compressor", 0)
        if ratio == SPARSE_RATIO:
            self.index_compressor = Compressor(setup, weights, f"{path}.index_compressor", 4 * setup.config.head_dim)
            self.index_wq_b = Linear(setup, weights[f"{path}.index_wq_b"])

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        query_latent: Float[Array, "tokens rank"],
        at: CompressedMetadata,
        cache: Compressed,
        layer: Layer,
    ) -> tuple[Keys, Compressed]:
        """`layer` counts the layers of this ratio only."""
        config, columns = self.setup.config, self.setup.config.compressor_columns(self.ratio)
        with jax.named_scope("compressor"):
            projected = self.projection(x, layer, dtype=jnp.float32)
            index_keys, state = cache.index_keys, cache.state
            if index_keys is not None:  # first, so that scoring can start beside the other compressor
                index_keys, state = self.index_compressor(projected, state, at.groups, index_keys, layer)
            entries, state = self.compressor(projected, state, at.groups, cache.entries, layer)
            kept = jnp.where(at.state_rows < 0, state.shape[1], at.state_rows)
            state = state.at[layer, kept].set(projected[:, :columns], mode="drop")
        cache = dataclasses.replace(cache, entries=entries, index_keys=index_keys, state=state)
        if index_keys is None:
            assert at.all_rows is not None
            return Keys(entries, layer, at.all_rows, at.counts), cache

        with jax.named_scope("indexer"):
            # The model scales the head weights by a positive constant, which cannot change the selection.
            rows = select_entries(
                self.index_wq_b(query_latent, layer).reshape(len(x), config.index_n_heads, -1),
                projected[:, columns : columns + config.index_n_heads],
                at.rotation,
                index_keys,
                layer,
                at.candidates,
                top_k=at.most,
                backend=self.setup.backend,
            )
        return Keys(entries, layer, rows, at.counts), cache
