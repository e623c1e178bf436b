"""What one device remembers of its requests."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from dsv4jax.config import SPARSE_RATIO, Config
from dsv4jax.config.units import MAX_DRAFT_TOKENS, PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.parallel.mesh import BY_CACHE_ROW, BY_REQUEST
from pallas_kernels.pools import IndexPool, LatentPool


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Per device."""

    slots: int
    pages: int
    window_blocks: int
    max_context: int


def ring_rows(config: Config, ratio: int) -> int:
    """A slot's compressor state is a ring indexed by position, long enough for one group and any wrong drafts."""
    return config.span(ratio) + MAX_DRAFT_TOKENS


def carried_rows(config: Config, ratio: int) -> int:
    """How many tokens before a group's start its entry pools. At a window block's end, the block keeps their state."""
    return config.span(ratio) - ratio


def latent_pool(config: Config, layers: int, rows: int, dtype: DTypeLike, quantized: bool, packed: bool) -> LatentPool:
    rotary = config.qk_rope_head_dim
    return LatentPool.zeros(layers, rows, config.head_dim, dtype, rotary=rotary, quantized=quantized, packed=packed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Compressed:
    """For the layers of one ratio. Page p owns `PAGE_TOKENS // ratio` rows of each pool, from p times that."""

    entries: LatentPool
    index_keys: IndexPool | None
    state: Float32[Array, "layers rows columns"]  # each slot's ring, then each window block's carried rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    page_table: Int32[Array, "slots pages"]
    window_table: Int32[Array, "slots blocks"]
    window: LatentPool
    compressed: dict[int, Compressed]  # by ratio

    @classmethod
    def zeros(cls, config: Config, capacity: Capacity, dtype: DTypeLike, *, quantized: bool, packed: bool) -> Self:
        """Only a cache that is not `packed` passes gradients; both kinds hold the same values."""
        latents = functools.partial(latent_pool, config, dtype=dtype, quantized=quantized, packed=packed)

        def compressed(ratio: int, layers: int) -> Compressed:
            rows, keys = capacity.pages * PAGE_TOKENS // ratio, None
            if ratio == SPARSE_RATIO:
                keys = IndexPool.zeros(layers, rows, config.index_head_dim, dtype, quantized=quantized, packed=packed)
            kept = capacity.slots * ring_rows(config, ratio) + capacity.window_blocks * carried_rows(config, ratio)
            state = jnp.zeros((layers, kept, config.compressor_columns(ratio)), jnp.float32)
            return Compressed(latents(layers, rows), keys, state)

        def table(tokens_per_entry: int) -> Array:
            return jnp.zeros((capacity.slots, -(-capacity.max_context // tokens_per_entry)), jnp.int32)

        return cls(
            table(PAGE_TOKENS),
            table(WINDOW_BLOCK_TOKENS),
            latents(config.num_hidden_layers, capacity.window_blocks * WINDOW_BLOCK_TOKENS),
            {ratio: compressed(ratio, len(layers)) for ratio, layers in config.compressed_layers.items()},
        )

    def specs(self) -> Any:
        """How the devices' caches join into global arrays."""
        pools = jax.tree.map(lambda _: BY_CACHE_ROW, self)
        return dataclasses.replace(pools, page_table=BY_REQUEST, window_table=BY_REQUEST)
