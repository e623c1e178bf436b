"""What the DP ranks exchange inside each layer, when a prompt is split over them.

All of a layer but attention works token by token. A slice of a prompt therefore needs only the window block before it,
and the compressed entries of the earlier slices. These are copied into the rank's own pools before anything reads them,
so the kernels do not know that the prompt is split.

A layer takes one collective, or two if its compressor overlaps. Each depends on the one before, so they cannot race.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from dsv4jax.cache import transfer
from dsv4jax.cache.cache import Cache
from dsv4jax.cache.transfer import Extent, Lanes
from dsv4jax.config.layers import LayerSpec
from dsv4jax.config.units import WINDOW_BLOCK_TOKENS
from dsv4jax.model.compressor import State, save_state
from dsv4jax.model.stack import LayerIndex


class SliceExchange(NamedTuple):
    """The units of the KV cache that the ranks copy in every layer of one step.

    Attributes:
        window_blocks: Those before each slice.
        entries: The compressed entries and indexer keys of the slices, in units of `WINDOW_BLOCK_TOKENS` positions.
    """

    window_blocks: Lanes
    entries: Lanes

    def extend_block_tables(self, cache: Cache) -> Cache:
        """Enters the pages and window blocks that this rank receives in its tables."""
        cache = transfer.enter_window_blocks(cache, self.window_blocks)
        return transfer.enter_pages(cache, self.entries, WINDOW_BLOCK_TOKENS)

    def share_token_ids(self, cache: Cache) -> Cache:
        """Returns the cache with the ids of the tokens before each slice, which Engram's n-grams reach."""
        with jax.named_scope("context_parallel"):
            token_ids = transfer.copy(cache.token_ids, (Extent(WINDOW_BLOCK_TOKENS), self.window_blocks))
        return dataclasses.replace(cache, token_ids=token_ids)

    def share_carried_state(
        self,
        state: State,
        projected: Float32[Array, "tokens columns"],
        *,
        state_rows: Int32[Array, "tokens"],
        carried: Extent,
    ) -> State:
        """Returns the state with the last tokens before each slice in it, which the slice's first entry pools.

        Args:
            state: The compressor state, before the layer's compressors have run.
            projected: The compressors' projection of this step's tokens.
            state_rows: As in `CompressedMetadata`.
            carried: The rows of a window block in this layer of the state.
        """
        assert carried.layer is not None
        with jax.named_scope("context_parallel"):
            # The rings' rows have to wait, since the compressors have yet to read what they hold.
            rows = jnp.where(state_rows >= carried.first_row, state_rows, -1)
            state = save_state(state, projected, rows=rows, cache_index=carried.layer)
            return transfer.copy(state, (carried, self.window_blocks))

    def share_keys(self, cache: Cache, spec: LayerSpec, index: LayerIndex) -> Cache:
        """Returns the cache with what this layer has written on the other ranks: window keys, entries, indexer keys."""
        nothing = transfer.same_extent(cache, Extent())
        window = transfer.same_extent(cache.window, Extent(WINDOW_BLOCK_TOKENS, layer=index.layer))
        kinds = [(dataclasses.replace(nothing, window=window), self.window_blocks)]
        if spec.has_compressor:
            extent = Extent(WINDOW_BLOCK_TOKENS // spec.ratio, layer=index.cache)
            paged = transfer.same_extent(cache.compressed[spec.ratio], extent)
            paged = dataclasses.replace(paged, state=nothing.compressed[spec.ratio].state)
            compressed = nothing.compressed | {spec.ratio: paged}
            kinds.append((dataclasses.replace(nothing, compressed=compressed), self.entries))
        with jax.named_scope("context_parallel"):
            return transfer.copy(cache, *kinds)
