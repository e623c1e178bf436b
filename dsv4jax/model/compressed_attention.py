"""What CSA and HCA layers add to the sliding window: compressed entries, and for CSA a selection among them."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.cache.cache import Compressed
from dsv4jax.cache.transfer import Extent
from dsv4jax.config.layers import CacheGroup, LayerSpec
from dsv4jax.model.compressor import Compressor, save_state
from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.model.indexer import Indexer, Selection
from dsv4jax.model.linear import Linear
from dsv4jax.model.metadata import AttentionMetadata, CompressedMetadata
from dsv4jax.model.stack import LayerIndex


class CompressedAttention(nnx.Module):
    """The compressors and indexers of the layers of one `CacheGroup`."""

    def __init__(self, setup: ModelContext, weights: Weights, group: CacheGroup):
        self.setup = setup
        self.group = group
        path = f"attn.long_range.{group.ratio}"
        # One GEMM gives the values and gates of each compressor in turn, and then the indexer's head weights.
        self.projection = Linear(setup, weights[f"{path}.projection"])
        self.compressor = Compressor(setup, weights, f"{path}.compressor", first_column=0)
        if group.has_index_keys:
            first_column = group.compressor_columns(setup.config.head_dim)
            self.index_compressor = Compressor(setup, weights, f"{path}.index_compressor", first_column=first_column)
            self.index_wq_b = Linear(setup, weights[f"{path}.index_wq_b"])

    @property
    def indexer(self) -> Indexer:
        """The group's indexers, if it has any."""
        config = self.setup.config
        return Indexer(self.setup, self.index_wq_b, self.group.state_columns(config.head_dim, config.index_head_dim))

    def write(
        self, x: Float[Array, "tokens hidden"], cache: Compressed, *, meta: AttentionMetadata, index: LayerIndex
    ) -> tuple[Compressed, Float32[Array, "tokens columns"]]:
        """Writes the entries that this step finishes. Returns the new cache, and the projection that `select` takes."""
        own = meta.compressed[self.group.ratio]
        index_keys = cache.index_keys
        state = cache.state
        assert state is not None
        projected = self.projection(x, index.cache, dtype=jnp.float32)
        if meta.exchange is not None and self.group.overlap:
            carried = Extent(self.group.carried_rows, first_row=own.first_carried_row, layer=index.cache)
            state = meta.exchange.share_carried_state(state, projected, state_rows=own.state_rows, carried=carried)
        if index_keys is not None:  # These come first, so that scoring can start beside the other compressor.
            index_keys, state = self.index_compressor(
                projected, state, index_keys, groups=own.groups, cache_index=index.cache
            )
        entries, state = self.compressor(projected, state, cache.entries, groups=own.groups, cache_index=index.cache)
        state = save_state(state, projected, rows=own.state_rows, cache_index=index.cache)
        return Compressed(entries, index_keys, state), projected

    def select(
        self,
        projected: Float32[Array, "tokens columns"],
        query_latent: Float[Array, "tokens rank"],
        cache: Compressed,
        *,
        meta: CompressedMetadata,
        spec: LayerSpec,
        index: LayerIndex,
        shared: Selection | None,
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> Selection:
        """Returns the entries that each token reads."""
        assert shared is None
        if cache.index_keys is None:
            assert meta.all_rows is not None
            return Selection(meta.all_rows)
        return self.indexer.select(
            query_latent, projected, cache.index_keys, meta=meta, spec=spec, index=index, quantized=quantized
        )

    def score(
        self,
        x: Float[Array, "tokens hidden"],
        query_latent: Float[Array, "tokens rank"],
        cache: Compressed,
        *,
        rows: Int32[Array, "tokens entries"],
        meta: AttentionMetadata,
        index: LayerIndex,
    ) -> Float32[Array, "tokens entries"]:
        """Returns the indexer's scores of these rows. It writes its keys again, so that they too come from this `x`."""
        cache, projected = self.write(x, cache, meta=meta, index=index)
        assert cache.index_keys is not None
        rotation = meta.compressed[self.group.ratio].rotation
        return self.indexer.score(query_latent, projected, cache.index_keys, rows=rows, rotation=rotation, index=index)
