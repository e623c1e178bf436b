"""What V4.1's layers add to the sliding window: entries and selections that a few layers make for the others."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.cache.cache import Compressed
from dsv4jax.config.layers import CacheGroup, LayerSpec
from dsv4jax.model.compressor import save_state
from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.model.indexer import Indexer, Selection
from dsv4jax.model.linear import Linear
from dsv4jax.model.metadata import AttentionMetadata, CompressedMetadata
from dsv4jax.model.stack import LayerIndex
from pallas_kernels.compressor import compress_entries, store_index_keys


class SharedAttention(nnx.Module):
    """The compressors and indexers of one `CacheGroup` whose layers share them.

    The compressors' weights are stacked by `LayerIndex.cache`, and the indexers' by `LayerIndex.indexer`.
    """

    def __init__(self, setup: ModelContext, weights: Weights, group: CacheGroup):
        self.setup = setup
        self.ratio = group.ratio
        path = f"attn.long_range.{group.ratio}"
        self.projection = Linear(setup, weights[f"{path}.projection"])
        self.norm = nnx.Param(weights[f"{path}.norm"])
        self.index_wk = Linear(setup, weights[f"{path}.index_wk"])
        self.index_norm = nnx.Param(weights[f"{path}.index_norm"])
        self.index_wq_b = Linear(setup, weights[f"{path}.index_wq_b"])
        self.index_weights = Linear(setup, weights[f"{path}.index_weights"])

    def write(
        self, x: Float[Array, "tokens hidden"], cache: Compressed, *, meta: AttentionMetadata, index: LayerIndex
    ) -> tuple[Compressed, Float[Array, "tokens hidden"]]:
        """Writes the entries that this step finishes, and the indexer's key for each.

        Returns:
            The new cache, and what `select` takes: here `x` itself.
        """
        own = meta.compressed[self.ratio]
        setup = self.setup
        eps = setup.config.rms_norm_eps
        assert cache.index_keys is not None
        projected = self.projection(x, index.cache, dtype=jnp.float32)
        unrotated, entries, state = compress_entries(
            projected,
            cache.state,
            own.groups,
            gain=self.norm[...],
            pool=cache.entries,
            layer=index.cache,
            dtype=setup.dtype,
            eps=eps,
            backend=setup.backend,
        )
        unrotated = jax.lax.stop_gradient(unrotated)  # an indexer's loss trains the indexer alone
        index_keys = store_index_keys(
            self.index_wk.for_tokens(own.groups.tokens[:, -1])(unrotated, index.cache),
            gain=self.index_norm[...],
            groups=own.groups,
            pool=cache.index_keys,
            layer=index.cache,
            eps=eps,
            backend=setup.backend,
        )
        if state is not None:
            state = save_state(state, projected, rows=own.state_rows, cache_index=index.cache)
        return Compressed(entries, index_keys, state), x

    def select(
        self,
        x: Float[Array, "tokens hidden"],
        query_latent: Float[Array, "tokens rank"],
        cache: Compressed,
        *,
        meta: CompressedMetadata,
        spec: LayerSpec,
        index: LayerIndex,
        shared: Selection | None,
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> Selection:
        """Returns the layer's selection, which is `shared` unless it makes its own."""
        assert shared is not None
        if not spec.has_indexer:
            return shared
        assert cache.index_keys is not None
        with jax.named_scope("indexer"):
            head_weights = self.index_weights(x, index.indexer, dtype=jnp.float32)
        indexer = Indexer(self.setup, self.index_wq_b, first_column=0)
        return indexer.select(
            query_latent,
            head_weights,
            cache.index_keys,
            meta=meta,
            spec=spec,
            index=index,
            blocks=shared.blocks,
            quantized=quantized,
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
        """Returns the indexer's scores of these rows."""
        assert cache.index_keys is not None
        head_weights = self.index_weights(x, index.indexer, dtype=jnp.float32)
        indexer = Indexer(self.setup, self.index_wq_b, first_column=0)
        rotation = meta.compressed[self.ratio].rotation
        return indexer.score(query_latent, head_weights, cache.index_keys, rows=rows, rotation=rotation, index=index)
