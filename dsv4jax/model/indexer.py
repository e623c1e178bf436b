"""The indexer, which selects the compressed entries that each token attends to."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.config import Config, LayerSpec
from dsv4jax.config.units import cdiv
from dsv4jax.model.chunks import in_chunks
from dsv4jax.model.context import ModelContext
from dsv4jax.model.linear import Linear
from dsv4jax.model.metadata import AttentionMetadata, CompressedMetadata
from dsv4jax.model.scores import CHUNK_TOKENS
from dsv4jax.model.stack import LayerIndex
from dsv4jax.parallel.topology import SHARED_INDEXER_TOKENS
from pallas_kernels.indexer import reference, select_entries, select_entries_and_blocks
from pallas_kernels.pools import IndexPool
from pallas_kernels.rotary import Rotation


class Selection(NamedTuple):
    """What an indexer has chosen for each token of a step. Where layers share it, it passes from one to the next.

    Attributes:
        rows: The pool rows of the token's best entries, in no particular order, followed by -1.
        blocks: The candidate pool, as the numbers of the token's best blocks of entries, if the model has one.
        scores: For each of `rows`, the indexer's score and attention's weight, if the step keeps them.
    """

    rows: Int32[Array, "tokens entries"]
    blocks: Int32[Array, "tokens blocks"] | None = None
    scores: Float32[Array, "tokens entries 2"] | None = None


def empty_selection(config: Config, meta: AttentionMetadata) -> Selection | None:
    """Returns the selection before the first layer, or None if the layers share none. Its shapes hold for a step."""
    if not config.architecture.shares_caches or not meta.compressed:
        return None
    tokens = len(meta.token_ids)
    rows = jnp.full((tokens, max(group.max_entries for group in meta.compressed.values())), -1)
    for spec in config.layers:
        if spec.uses_candidates:
            assert config.candidate_topk_blocks and config.candidate_block_size
            all_blocks = cdiv(meta.compressed[spec.ratio].candidates.capacity, config.candidate_block_size)
            return Selection(rows, jnp.full((tokens, min(config.candidate_topk_blocks, all_blocks)), -1))
    return Selection(rows)


def with_width(rows: Int32[Array, "tokens entries"], width: int) -> Int32[Array, "tokens width"]:
    """Adds or drops trailing -1s. In a short context, the caches of two ratios allow selections of different widths."""
    if rows.shape[1] >= width:
        return rows[:, :width]
    return jnp.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=-1)


class Indexer(NamedTuple):
    """The indexers of one `CacheGroup`. The group's module owns their weights, as the stored paths require.

    Attributes:
        setup: The model's context.
        wq_b: The projection from the query latent to the indexer's heads.
        first_column: Where the weights of those heads begin in the projection that `select` is given.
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
        spec: LayerSpec,
        index: LayerIndex,
        blocks: Int32[Array, "tokens blocks"] | None = None,
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> Selection:
        """Returns each token's best entries, with the candidate pool for the layers above.

        Args:
            query_latent: The low-rank query, which the indexer shares with attention.
            projected: A projection of the layer's input, which holds the weights of the indexer's heads.
            keys: The indexer's keys, with those of this step written.
            meta: The cache group's metadata.
            spec: What kind of layer this is.
            index: The layer's indices.
            blocks: The candidate pool so far, if some layer selects within one.
            quantized: The query latent in FP8, as in `Linear`.
        """
        topology = self.setup.topology
        tokens = len(query_latent)
        if topology.tp_size == 1 or tokens < SHARED_INDEXER_TOKENS:
            return self._select(
                query_latent, projected, keys, meta=meta, spec=spec, index=index, blocks=blocks, quantized=quantized
            )

        # Every device of a DP rank has all the keys, so each can select for some of the tokens.
        with jax.named_scope("indexer"):
            per_token = (query_latent, projected, blocks, meta.rotation, meta.candidates.owners, meta.candidates.counts)
            query_latent, projected, own_blocks, rotation, owners, counts = jax.tree.map(topology.own_tokens, per_token)
        candidates = dataclasses.replace(meta.candidates, owners=owners, counts=counts)
        meta = meta._replace(rotation=rotation, candidates=candidates)
        share = self._replace(wq_b=self.wq_b.for_tokens(topology.own_tokens(jnp.arange(tokens))))
        own = share._select(query_latent, projected, keys, meta=meta, spec=spec, index=index, blocks=own_blocks)
        if own.blocks is None or not spec.makes_candidates:
            return Selection(topology.join_tokens(own.rows, tokens), blocks)
        both = topology.join_tokens(jnp.hstack([own.rows, own.blocks]), tokens)  # two collectives could race
        return Selection(*jnp.split(both, [own.rows.shape[1]], axis=1))

    def _select(
        self,
        query_latent: Array,
        projected: Array,
        keys: IndexPool,
        *,
        meta: CompressedMetadata,
        spec: LayerSpec,
        index: LayerIndex,
        blocks: Array | None,
        quantized: Array | None = None,
    ) -> Selection:
        tokens = len(query_latent)
        heads = self.setup.config.index_n_heads
        with jax.named_scope("indexer"):
            queries = self.wq_b(query_latent, index.indexer, quantized=quantized).reshape(tokens, heads, -1)
            # The model scales the head weights by a positive constant, which cannot change the selection.
            operands = (queries, projected, meta.rotation, keys, index.cache, meta.candidates)
            options: dict[str, Any] = {
                "top_k": meta.max_entries,
                "first_column": self.first_column,
                "fp8": self.setup.is_fp8_step(tokens),
                "backend": self.setup.backend,
            }
            if blocks is None or spec.candidate_source is None:
                return Selection(select_entries(*operands, **options), blocks)
            options["block_size"] = self.setup.config.candidate_block_size
            if spec.makes_candidates:
                return Selection(*select_entries_and_blocks(*operands, top_blocks=blocks.shape[1], **options))
            return Selection(select_entries(*operands, blocks=blocks, **options), blocks)

    def score(
        self,
        query_latent: Float[Array, "tokens rank"],
        projected: Float32[Array, "tokens columns"],
        keys: IndexPool,
        *,
        rows: Int32[Array, "tokens entries"],
        rotation: Rotation,
        index: LayerIndex,
    ) -> Float32[Array, "tokens entries"]:
        """Returns the scores of these rows of `keys`, with 0 for -1. The other arguments are `select`'s."""
        config = self.setup.config
        heads = config.index_n_heads
        queries = self.wq_b(query_latent, index.indexer).reshape(len(query_latent), heads, -1)
        head_weights = projected[:, self.first_column : self.first_column + heads]

        def of_chunk(queries: Array, head_weights: Array, rotation: Array, rows: Array) -> Array:
            queries = reference.prepare_queries(queries, rotation, keys)
            return jnp.where(rows >= 0, reference.score(queries, head_weights, keys, index.cache, rows), 0)

        scores = in_chunks(of_chunk, queries, head_weights, rotation, rows, size=CHUNK_TOKENS)
        return scores * (heads * config.index_head_dim) ** -0.5
