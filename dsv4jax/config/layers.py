"""What each layer of a model is: the KV cache that it writes and reads, how it selects entries, and how it routes.

`layer_specs` is the one place where a config's `compress_ratios` are given their meaning. Other code asks a
`LayerSpec` or a `CacheGroup` for the property that it depends on, and never compares a ratio with a number.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, Protocol

from dsv4jax.config.architecture import Architecture
from dsv4jax.config.units import MAX_DRAFT_TOKENS

type RopeTable = Literal["plain", "compressed"]

SPARSE_RATIO = 4  # In DeepSeek-V4, the layers of this ratio overlap their groups and have an indexer.


class LayerFields(Protocol):
    """The fields of a config that decide what its layers are."""

    @property
    def num_hidden_layers(self) -> int: ...

    @property
    def compress_ratios(self) -> tuple[int, ...]: ...

    @property
    def num_hash_layers(self) -> int: ...

    @property
    def architecture(self) -> Architecture: ...

    @property
    def kv_source_layer_ids(self) -> tuple[int, ...] | None: ...

    @property
    def index_source_layer_ids(self) -> tuple[int, ...] | None: ...

    @property
    def candidate_source_layer_id(self) -> int | None: ...

    @property
    def engram_layer_ids(self) -> tuple[int, ...] | None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer. The defaults describe a layer that reads only its sliding window.

    Attributes:
        index: The layer's number, from 0.
        ratio: How many tokens give one entry of the compressed KV cache that the layer reads, or 0 if it reads none.
            A ratio of 1 is a real cache, with an entry for every token.
        overlap: Whether an entry also pools the group of tokens before its own.
        kv_source: The layer whose compressor writes those entries: this layer or an earlier one. None if `ratio` is 0.
        index_source: The layer whose indexer selects the entries that a token reads: this layer or an earlier one. A
            layer that names itself here and another in `kv_source` selects afresh from that layer's cache. None if
            a token reads every entry that it can see.
        candidate_source: The layer whose indexer draws up the candidate pool, which is each token's best blocks of
            entries. If that is an earlier layer, this layer's indexer selects only within the pool. None if the layer
            has no indexer, or no part in a pool.
        router: `hash` looks a token's experts up by its id, and `score` takes the experts with the highest scores.
        rope: The rotary table. `plain` has the base `rope_theta`; `compressed` has `compress_rope_theta`, and YaRN.
        engram: Whether an n-gram lookup is added to the residual streams before the layer.
    """

    index: int
    ratio: int = 0
    overlap: bool = False
    kv_source: int | None = None
    index_source: int | None = None
    candidate_source: int | None = None
    router: Literal["hash", "score"] = "score"
    rope: RopeTable = "plain"
    engram: bool = False

    def __post_init__(self) -> None:
        if (self.kv_source is None) != (self.ratio == 0):
            raise ValueError(f"layer {self.index} needs a kv_source exactly if its ratio is above 0: {self}")
        if self.kv_source is None and (self.overlap or self.is_sparse):
            raise ValueError(f"layer {self.index} has no compressed entries to overlap or to select from: {self}")
        if any(source is not None and not 0 <= source <= self.index for source in (self.kv_source, self.index_source)):
            raise ValueError(f"layer {self.index} can take its entries and selection only from itself or below: {self}")

    @property
    def is_compressed(self) -> bool:
        """Whether the layer reads compressed entries beside its sliding window."""
        return self.kv_source is not None

    @property
    def is_sparse(self) -> bool:
        """Whether the layer reads a selection of the compressed entries, rather than all of them."""
        return self.index_source is not None

    @property
    def has_compressor(self) -> bool:
        """Whether the layer writes compressed entries of its own."""
        return self.kv_source == self.index

    @property
    def has_indexer(self) -> bool:
        """Whether the layer makes a selection of its own."""
        return self.index_source == self.index

    @property
    def makes_candidates(self) -> bool:
        """Whether the layer's indexer draws up the candidate pool."""
        return self.candidate_source == self.index

    @property
    def uses_candidates(self) -> bool:
        """Whether the layer's indexer selects within the candidate pool of an earlier layer."""
        return self.candidate_source is not None and not self.makes_candidates


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheGroup:
    """The compressed KV caches of one ratio. They are stacked in one pool, and share their addresses in a step.

    Attributes:
        ratio: How many tokens give one entry.
        overlap: Whether an entry also pools the group of tokens before its own.
        has_index_keys: Whether each entry has a key for the indexer beside it.
        layers: The layers that write a cache of this group, in the order of the stack.
        keys_from_entries: Whether the indexer's key is projected from its entry, rather than pooled by a compressor of
            its own. The group's compressors then have no position embedding, and at a ratio of 1 no gates.
    """

    ratio: int
    overlap: bool
    has_index_keys: bool
    layers: tuple[int, ...]
    keys_from_entries: bool = False

    @property
    def has_gates(self) -> bool:
        """Whether a compressor weighs the tokens that it pools."""
        return self.span > 1 or not self.keys_from_entries

    @property
    def span(self) -> int:
        """How many tokens one entry pools."""
        return 2 * self.ratio if self.overlap else self.ratio

    @property
    def ring_rows(self) -> int:
        """The rows of compressor state that a request keeps: enough for one entry, and for any rejected drafts."""
        return self.span + MAX_DRAFT_TOKENS

    @property
    def carried_rows(self) -> int:
        """How many tokens before its own group an entry pools. A window block keeps that many rows of state."""
        return self.span - self.ratio

    def compressor_columns(self, width: int) -> int:
        """The number of values and gates that each token gives a compressor whose entries have `width` channels."""
        channels = 2 * width if self.overlap else width
        return 2 * channels if self.has_gates else channels

    def state_columns(self, head_dim: int, index_head_dim: int) -> int:
        """The values and gates that are kept of one token, over the attention's compressor and the indexer's."""
        if not self.has_gates:
            return 0
        has_index_compressor = self.has_index_keys and not self.keys_from_entries
        return self.compressor_columns(head_dim + (index_head_dim if has_index_compressor else 0))


def layer_specs(config: LayerFields) -> tuple[LayerSpec, ...]:
    """Describes each layer of a config. Lists of layer ids may go on past the last layer, as in a model that is cut."""
    return _sharing_layers(config) if config.architecture.shares_caches else _independent_layers(config)


def _independent_layers(config: LayerFields) -> tuple[LayerSpec, ...]:
    """Describes the layers of DeepSeek-V4, none of which shares a cache or a selection with another."""
    specs = []
    for index, ratio in enumerate(config.compress_ratios[: config.num_hidden_layers]):
        sparse = ratio == SPARSE_RATIO
        spec = LayerSpec(
            index=index,
            ratio=ratio,
            overlap=sparse,
            kv_source=index if ratio else None,
            index_source=index if sparse else None,
            router="hash" if index < config.num_hash_layers else "score",
            rope="compressed" if ratio else "plain",
        )
        specs.append(spec)
    return tuple(specs)


def _sharing_layers(config: LayerFields) -> tuple[LayerSpec, ...]:
    """Describes the layers of DeepSeek-V4.1, which take their entries and their selection from the nearest source."""
    ratios = config.compress_ratios[: config.num_hidden_layers]
    kv_sources = [layer for layer in config.kv_source_layer_ids or () if layer < len(ratios)]
    index_sources = [layer for layer in config.index_source_layer_ids or () if layer < len(ratios)]
    pool_source = config.candidate_source_layer_id
    if pool_source is not None and pool_source >= len(ratios):
        pool_source = None
    _check_sources(ratios, kv_sources=kv_sources, index_sources=index_sources, pool_source=pool_source)

    specs = []
    for index, ratio in enumerate(ratios):
        spec = LayerSpec(
            index=index,
            router="hash" if index < config.num_hash_layers else "score",
            engram=index in (config.engram_layer_ids or ()),
        )
        if ratio:
            in_pool = pool_source is not None and index >= pool_source and index in index_sources
            spec = dataclasses.replace(
                spec,
                ratio=ratio,
                kv_source=_nearest(kv_sources, index),
                index_source=_nearest(index_sources, index),
                candidate_source=pool_source if in_pool else None,
                rope="compressed",
            )
        specs.append(spec)
    return tuple(specs)


def _check_sources(
    ratios: Sequence[int], *, kv_sources: Sequence[int], index_sources: Sequence[int], pool_source: int | None
) -> None:
    for layer in kv_sources:
        if layer not in index_sources:
            raise ValueError(f"layer {layer} is in kv_source_layer_ids, so it must be in index_source_layer_ids too")
    for layer in index_sources:
        if not ratios[layer]:
            raise ValueError(f"layer {layer} is in index_source_layer_ids, but its entry of compress_ratios is 0")
    for layer, ratio in enumerate(ratios):
        source = _nearest(kv_sources, layer)
        if ratio and (source is None or ratios[source] != ratio):
            raise ValueError(
                f"layer {layer} has a compression ratio of {ratio}, so the nearest of kv_source_layer_ids "
                f"{list(kv_sources)} at or below it must have that ratio too"
            )
    if pool_source is not None and (pool_source not in index_sources or pool_source < kv_sources[-1]):
        raise ValueError(
            f"candidate_source_layer_id {pool_source} must be in index_source_layer_ids, with none of "
            f"kv_source_layer_ids {list(kv_sources)} above it"
        )


def _nearest(sources: Sequence[int], layer: int) -> int | None:
    return max((source for source in sources if source <= layer), default=None)


def cache_groups(layers: Sequence[LayerSpec], *, keys_from_entries: bool = False) -> dict[int, CacheGroup]:
    """Groups the compressed KV caches of `layers` by ratio, from the lowest ratio to the highest."""
    groups = {}
    for ratio in sorted({layer.ratio for layer in layers if layer.is_compressed}):
        readers = [layer for layer in layers if layer.ratio == ratio]
        if len({(layer.overlap, layer.is_sparse) for layer in readers}) > 1:
            raise ValueError(f"the layers of ratio {ratio} must agree on whether they overlap and whether they select")
        groups[ratio] = CacheGroup(
            ratio=ratio,
            overlap=readers[0].overlap,
            has_index_keys=readers[0].is_sparse,
            layers=tuple(layer.index for layer in readers if layer.has_compressor),
            keys_from_entries=keys_from_entries,
        )
    return groups
