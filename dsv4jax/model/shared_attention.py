"""What V4.1's layers add to the sliding window: entries and selections that a few layers make for the others."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsv4jax.cache.cache import Compressed
from dsv4jax.config.layers import CacheGroup, LayerSpec
from dsv4jax.model.compressor import save_state
from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.model.indexer import Indexer, Selection
from dsv4jax.model.linear import Linear
from dsv4jax.model.metadata import CompressedMetadata
from dsv4jax.model.stack import LayerIndex
from pallas_kernels.compressor import compress_entries, store_index_keys


class SharedAttention(nnx.Module):
    """The compressors and indexers of one `CacheGroup` whose layers share them.

    The compressors' weights are stacked by `LayerIndex.cache`, and the indexers' by `LayerIndex.indexer`.
    """

    def __init__(self, setup: ModelContext, weights: Weights, group: CacheGroup):
        self.setup = setup
        path = f"attn.long_range.{group.ratio}"
        self.projection = Linear(setup, weights[f"{path}.projection"])
        self.norm = nnx.Param(weights[f"{path}.norm"])
        self.index_wk = Linear(setup, weights[f"{path}.index_wk"])
        self.index_norm = nnx.Param(weights[f"{path}.index_norm"])
        self.index_wq_b = Linear(setup, weights[f"{path}.index_wq_b"])
        self.index_weights = Linear(setup, weights[f"{path}.index_weights"])

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        query_latent: Float[Array, "tokens rank"],
        cache: Compressed,
        *,
        meta: CompressedMetadata,
        spec: LayerSpec,
        index: LayerIndex,
        shared: Selection | None,
    ) -> tuple[Selection, Compressed]:
        """Does whichever of writing entries and selecting them falls to this layer.

        Returns:
            The layer's selection, which is `shared` unless it makes its own, and the new cache.
        """
        assert shared is not None
        if spec.has_compressor:
            with jax.named_scope("compressor"):
                cache = self._write_entries(x, cache, meta=meta, index=index)
        if not spec.has_indexer:
            return shared, cache
        assert cache.index_keys is not None
        with jax.named_scope("indexer"):
            head_weights = self.index_weights(x, index.indexer, dtype=jnp.float32)
        indexer = Indexer(self.setup, self.index_wq_b, first_column=0)
        selection = indexer.select(
            query_latent, head_weights, cache.index_keys, meta=meta, spec=spec, index=index, blocks=shared.blocks
        )
        return selection, cache

    def _write_entries(
        self, x: Float[Array, "tokens hidden"], cache: Compressed, *, meta: CompressedMetadata, index: LayerIndex
    ) -> Compressed:
        """Writes the entries that this step finishes, and the indexer's key for each."""
        setup = self.setup
        eps = setup.config.rms_norm_eps
        assert cache.index_keys is not None
        projected = self.projection(x, index.cache, dtype=jnp.float32)
        unrotated, entries, state = compress_entries(
            projected,
            cache.state,
            meta.groups,
            gain=self.norm[...],
            pool=cache.entries,
            layer=index.cache,
            dtype=setup.dtype,
            eps=eps,
            backend=setup.backend,
        )
        index_keys = store_index_keys(
            self.index_wk(unrotated, index.cache),
            gain=self.index_norm[...],
            groups=meta.groups,
            pool=cache.index_keys,
            layer=index.cache,
            eps=eps,
            backend=setup.backend,
        )
        if state is not None:
            state = save_state(state, projected, rows=meta.state_rows, cache_index=index.cache)
        return Compressed(entries, index_keys, state)
