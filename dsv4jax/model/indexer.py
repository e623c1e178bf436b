"""The indexer, which selects the compressed entries that each token attends to."""

from typing import NamedTuple

import chex
import jax
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.model.context import ModelContext
from dsv4jax.model.linear import Linear
from dsv4jax.model.metadata import CompressedMetadata
from dsv4jax.model.stack import LayerIndex
from pallas_kernels.indexer import select_entries
from pallas_kernels.pools import IndexPool


class Indexer(NamedTuple):
    """The indexers of one `CacheGroup`. `CompressedAttention` owns their weights, as the stored paths require.

    Attributes:
        setup: The model's context.
        wq_b: The projection from the query latent to the indexer's heads.
        first_column: Where the weights of those heads begin in the compressors' projection.
    """

    setup: ModelContext
    wq_b: Linear
    first_column: int

    def select(
        self,
        query_latent: Float[Array, "tokens rank"],
        projected: Float32[Array, "tokens columns"],
        keys: IndexPool,
        *,
        meta: CompressedMetadata,
        index: LayerIndex,
    ) -> Int32[Array, "tokens entries"]:
        """Returns the pool rows of each token's best entries, in no particular order, followed by -1.

        Args:
            query_latent: The low-rank query, which the indexer shares with attention.
            projected: The compressors' projection of this step's tokens.
            keys: The indexer's keys, with those of this step written.
            meta: The cache group's metadata.
            index: The layer's indices.
        """
        tokens = len(query_latent)
        heads = self.setup.config.index_n_heads
        with jax.named_scope("indexer"):
            queries = self.wq_b(query_latent, index.indexer).reshape(tokens, heads, -1)
            # The model scales the head weights by a positive constant, which cannot change the selection.
            head_weights = projected[:, self.first_column : self.first_column + heads]
            chex.assert_shape(head_weights, (tokens, heads))
            return select_entries(
                queries,
                head_weights,
                meta.rotation,
                pool=keys,
                layer=index.cache,
                candidates=meta.candidates,
                top_k=meta.max_entries,
                backend=self.setup.backend,
            )
