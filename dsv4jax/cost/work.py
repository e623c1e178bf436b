"""Counts the bytes, FLOPs and kernel launches of each part of a step on one device, from the config alone."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from dsv4jax.checkpoint.layout import WeightSpec, weight_specs
from dsv4jax.checkpoint.tables import table_bytes
from dsv4jax.config import Config
from dsv4jax.config.engram import SCALE_BLOCK
from dsv4jax.config.layers import LayerSpec
from dsv4jax.config.units import WINDOW_BLOCK_TOKENS
from dsv4jax.parallel.dispatch import Dispatcher, PulledDispatcher
from dsv4jax.parallel.mesh import TENSOR, partition_spec
from dsv4jax.parallel.topology import SHARED_INDEXER_TOKENS, shared_expert_shares
from pallas_kernels.gemm import Format
from pallas_kernels.gemm.fp8 import MIN_TOKENS

# A weight's share of its block's scale is included.
BYTES_PER_WEIGHT: dict[Format, float] = {
    "dense": 2,
    "fp8": 1 + 1 / 256,
    "fp8_32": 1 + 1 / 256,
    "mxfp4": 17 / 32,
    "nvfp4": 9 / 16,
}

_KEY_SCALE_BYTES = 8  # of one row of V4's KV cache
# XLA chooses how to fuse these two, so their counts are assumed.
_ENGRAM_LAUNCHES = 8  # in one layer, beside its GEMM
_COPY_LAUNCHES = 8  # that gather and scatter the rows of one copy between ranks
# As in the indexer's top-k kernel, whose trace shows about 4 us for each further tile of scores.
_TOP_K_GROUP = 16
_TOP_K_TILE = 4096
_LAUNCHES_A_TILE = 2


class Work(NamedTuple):
    """What one part of a step does on one device."""

    bytes: float = 0  # of weights and KV cache, which no kernel can avoid reading
    flops: float = 0  # in bf16. One in FP8 counts as a half, since the tensor cores do twice as many
    launches: float = 0  # kernels, or for the exchange collectives
    traffic: float = 0  # bytes of activations, which the roofline leaves out; the exchange's cross the interconnect


def total(parts: Iterable[Work]) -> Work:
    """Returns the sum of one or more pieces of work."""
    return Work(*(sum(values) for values in zip(*parts, strict=True)))


class Batch(NamedTuple):
    """Requests of one DP rank that are alike in one step."""

    requests: float
    context: int  # tokens that each request already has
    new_tokens: int  # of each request
    tokens: float  # new tokens of all the requests
    sampled: float = 0  # tokens of all the requests whose logits are computed


class Size(NamedTuple):
    """The size of some weights on one device, over all layers. Routed weights count one expert of each layer."""

    bytes: float
    parameters: float


@dataclasses.dataclass(frozen=True)
class WorkCounter:
    """The work of one device of a mesh. Its attributes are as in `CostModel`."""

    config: Config
    weight_format: Format
    dp_size: int
    tp_size: int
    activations: str = "bf16"

    def attention(self, batch: Batch) -> Work:
        """Returns the work of the attention kernel, without the projections around it."""
        config = self.config
        window_keys = config.num_hidden_layers * min(batch.context + batch.new_tokens, config.sliding_window)
        entries = 0  # that one token reads, over all layers
        for layer in config.layers:
            visible = _mean_entries(batch, layer)
            entries += min(visible, config.index_topk) if layer.is_sparse else visible
        query_width = config.num_attention_heads * config.head_dim / self.tp_size
        return Work(
            bytes=batch.requests * (window_keys * self._window_key_bytes + entries * self._entry_bytes),
            flops=4 * batch.tokens * (window_keys + entries) * query_width,
            launches=2 * config.num_hidden_layers,
            traffic=4 * batch.tokens * query_width * config.num_hidden_layers,
        )

    def indexer(self, batch: Batch) -> Work:
        """Returns the work of scoring and selecting entries."""
        config = self.config
        layers = [layer for layer in config.layers if layer.has_indexer]
        pool = (config.candidate_topk_blocks or 0) * (config.candidate_block_size or 0)
        entries = 0  # that one token scores, over all layers
        launches = 0.0
        for layer in layers:
            visible = _mean_entries(batch, layer)
            scored = min(visible, pool) if layer.uses_candidates else visible
            entries += scored
            launches += 3 + layer.makes_candidates + _long_top_k_launches(scored, config.index_topk)
        query_width = config.index_n_heads * config.index_head_dim
        return Work(
            bytes=batch.requests * entries * self._index_key_bytes,
            flops=2 * batch.tokens * entries * query_width * (1 - self._fp8_saving(batch.tokens)),
            launches=launches,
            traffic=batch.tokens * (6 * query_width * len(layers) + 8 * entries),  # queries, and float32 scores
        )

    def indexer_shares(self, batch: Batch) -> int:
        """Returns how many devices divide the indexer's work in a step of all these tokens."""
        return self.tp_size if batch.tokens >= SHARED_INDEXER_TOKENS else 1

    def experts(self, tokens: float, touched: float) -> Work:
        """Returns the work of the routed experts, when each DP rank routes `tokens` and a layer reads `touched`."""
        config = self.config
        rows = tokens * config.num_experts_per_tok / self.tp_size  # that come to the average device
        saving = 0 if self.weight_format == "nvfp4" else self._fp8_saving(tokens)
        return Work(
            bytes=touched * self.expert_size.bytes,
            flops=2 * rows * self.expert_size.parameters * (1 - saving),
            launches=4 * config.num_hidden_layers,
            traffic=8 * rows * config.hidden_size * config.num_hidden_layers,
        )

    def dense(self, batch: Batch) -> Work:
        """Returns the work of the projections and the LM head."""
        projections = self._projections
        head_parameters = self.config.vocab_size * self.config.hidden_size / self.tp_size
        token_flops = projections.flops - 2 * self._rounded_size.parameters * self._fp8_saving(batch.tokens)
        return Work(
            bytes=projections.bytes + 2 * head_parameters,
            flops=batch.tokens * token_flops + 2 * batch.sampled * head_parameters,
            launches=projections.launches + 1,
            traffic=batch.tokens * projections.traffic,
        )

    def exchange(self, batch: Batch, dispatcher: Dispatcher) -> Work:
        """Returns the work of the experts' exchange in this form, and of the tensor axis."""
        config = self.config
        layers = config.num_hidden_layers
        collectives = dispatcher.collectives
        exchanged_bytes = self._exchanged_bytes(batch)
        if isinstance(dispatcher, PulledDispatcher):
            collectives = 1  # its three barriers are assumed to take as long
            exchanged_bytes *= 1 - (1 - 1 / (self.dp_size * self.tp_size)) ** config.num_experts_per_tok
        launches = 0
        if self.dp_size > 1:
            launches += collectives * layers
        if self.tp_size > 1:
            launches += 2 * layers + 2  # two all-reduces a layer, one of the embedding, and the logits' all-gather
        all_reduce_bytes = 16 * batch.tokens * config.hidden_size * layers  # in float32
        all_gather_bytes = 4 * batch.sampled * config.vocab_size
        tensor_axis_bytes = (all_reduce_bytes + all_gather_bytes) * (1 - 1 / self.tp_size)
        if self.indexer_shares(batch) > 1:
            indexers = sum(layer.has_indexer for layer in config.layers)
            launches += indexers
            tensor_axis_bytes += 4 * batch.tokens * config.index_topk * indexers * (1 - 1 / self.tp_size)
        return Work(launches=launches, traffic=exchanged_bytes + tensor_axis_bytes)

    def table_exchange(self, batch: Batch) -> Work:
        """Returns the collectives that fetch Engram's rows from tables which are split over the devices."""
        per_layer = 2 * (self.dp_size > 1) + (self.tp_size > 1)
        copies = self.dp_size - 1 + 2 * (1 - 1 / self.tp_size)  # a reduce-scatter, and an all-reduce
        return Work(launches=per_layer * len(self._tables), traffic=copies * batch.tokens * self._fetched_bytes)

    def slice_copies(self, batch: Batch) -> tuple[Work, Work]:
        """Returns the collectives, and the kernels, that a step adds in order to split a prompt over the ranks."""
        config = self.config
        copies = 0
        size = 0.0
        for layer in config.layers:
            copies += 1
            size += self.dp_size * WINDOW_BLOCK_TOKENS * self._window_key_bytes
            if layer.has_compressor:
                row_bytes = self._entry_bytes + layer.is_sparse * self._index_key_bytes
                size += self.dp_size * batch.tokens / layer.ratio * row_bytes
            if layer.overlap:
                group = config.cache_groups[layer.ratio]
                columns = group.state_columns(config.head_dim, config.index_head_dim)
                copies += 1
                size += self.dp_size * group.carried_rows * columns * 4
        all_reduces = Work(launches=copies, traffic=2 * size * (1 - 1 / self.dp_size))
        return all_reduces, Work(launches=_COPY_LAUNCHES * copies, traffic=4 * size)

    def rest(self, batch: Batch) -> Work:
        """Returns the work of the small kernels: mHC, norms, compressors, routing, Engram and sampling."""
        config = self.config
        compressors = sum(layer.has_compressor for layer in config.layers)
        stream_updates = config.num_hidden_layers + len(self._tables)
        residual_bytes = 12 * config.hc_mult * batch.tokens * config.hidden_size * stream_updates
        sampling_bytes = 16 * batch.sampled * config.vocab_size
        small_kernels = Work(
            bytes=self._float32_size.bytes + batch.tokens * self._fetched_bytes,
            launches=10 * config.num_hidden_layers + 3 * compressors + _ENGRAM_LAUNCHES * len(self._tables),
            traffic=residual_bytes + 2 * self._exchanged_bytes(batch) + sampling_bytes,
        )
        return total([small_kernels, self._share_copies])

    def weight_bytes(self) -> float:
        """Returns the bytes of the weights that one device holds, the drafter's included and Engram's tables not."""
        devices = self.dp_size * self.tp_size
        specs = [spec for spec in weight_specs(self.config) if spec.kind != "table"]
        return sum((spec.experts / devices or 1) * self._size([spec], held=True).bytes for spec in specs)

    def table_bytes(self) -> int:
        """Returns the bytes of Engram's whole tables."""
        return sum(map(table_bytes, self._tables))

    @functools.cached_property
    def expert_size(self) -> Size:
        """The size of one routed expert of each layer."""
        return self._size(spec for spec in self._specs if spec.experts)

    def _exchanged_bytes(self, batch: Batch) -> float:
        """Returns the bytes that a device sends: a bf16 row for each token to each other DP rank, out and back."""
        return 4 * batch.tokens * self.config.hidden_size * (self.dp_size - 1) * self.config.num_hidden_layers

    @property
    def _window_key_bytes(self) -> float:
        config = self.config
        if config.architecture.narrow_cache:
            return config.head_dim * (1 + 1 / 32)  # MXFP8
        return config.head_dim + config.qk_rope_head_dim + _KEY_SCALE_BYTES  # FP8, but the rotary part is bf16

    @property
    def _entry_bytes(self) -> float:
        narrow = self.config.architecture.narrow_cache
        return self.config.head_dim * BYTES_PER_WEIGHT["nvfp4"] if narrow else self._window_key_bytes

    @property
    def _index_key_bytes(self) -> float:
        return self.config.index_head_dim * BYTES_PER_WEIGHT["mxfp4"]

    @property
    def _fetched_bytes(self) -> float:
        """The bytes that one token fetches from Engram's tables."""
        engram = self.config.engram
        return len(self._tables) * engram.columns * engram.head_dim * (1 + 1 / SCALE_BLOCK) if engram else 0

    @functools.cached_property
    def _specs(self) -> list[WeightSpec]:
        """The model's weights, without the drafter's."""
        return list(weight_specs(dataclasses.replace(self.config, num_nextn_predict_layers=0)))

    @functools.cached_property
    def _tables(self) -> list[WeightSpec]:
        return [spec for spec in self._specs if spec.kind == "table"]

    @functools.cached_property
    def _float32_size(self) -> Size:
        return self._size(spec for spec in self._specs if spec.kind == "float32")

    @functools.cached_property
    def _share_copies(self) -> Work:
        """The work of copying this device's share of the shared expert's two matrices, if a tensor axis divides it."""
        if shared_expert_shares(self.config.moe_intermediate_size, self.tp_size) == 1:
            return Work()
        size = self._size(spec for spec in self._specs if spec.path.startswith("ffn.shared_"))
        return Work(launches=2 * self.config.num_hidden_layers, traffic=2 * size.bytes)

    @functools.cached_property
    def _projections(self) -> Work:
        """The work of the layers' dense GEMMs. Its FLOPs and its traffic are those of one token."""
        specs = [spec for spec in self._specs if spec.kind == "matrix" and not spec.experts and spec.path != "head"]
        size = self._size(specs)
        return Work(
            bytes=size.bytes,
            flops=2 * size.parameters,
            launches=sum(len(spec.layers) for spec in specs),
            traffic=sum(2 * sum(spec.layer_shape) * len(spec.layers) for spec in specs),
        )

    @functools.cached_property
    def _rounded_size(self) -> Size:
        """The size of the projections that take FP8 activations."""
        quantized = [spec for spec in self._specs if spec.released_as != "dense" and not spec.experts]
        rounds_heads = self.config.architecture.rounds_heads
        return self._size(spec for spec in quantized if spec.kind == "matrix" and (rounds_heads or not spec.groups))

    def _fp8_saving(self, tokens: float) -> float:
        """Returns the share of a product's time that FP8 activations save in a step of this many tokens."""
        return 0.5 if self.activations == "fp8" and self.weight_format != "dense" and tokens >= MIN_TOKENS else 0

    def _size(self, specs: Iterable[WeightSpec], *, held: bool = False) -> Size:
        """Returns the size of what a device computes with, or of what it holds, which is all of the shared expert."""
        total_bytes = 0.0
        total_parameters = 0.0
        for spec in specs:
            shards = self.tp_size if TENSOR in partition_spec(spec.path) else 1
            if spec.path.startswith("ffn.shared_") and not held:
                shards = shared_expert_shares(self.config.moe_intermediate_size, self.tp_size)
            parameters = math.prod(spec.layer_shape) * len(spec.layers) / shards
            total_bytes += parameters * self._bytes_per_parameter(spec)
            total_parameters += parameters
        return Size(total_bytes, total_parameters)

    def _bytes_per_parameter(self, spec: WeightSpec) -> float:
        if spec.kind in ("float32", "ids"):
            return 4
        # As in `load`, the format is the routed experts', but `dense` expands every quantised matrix.
        follows_format = spec.experts or self.weight_format == "dense"
        return BYTES_PER_WEIGHT[self.weight_format if follows_format else spec.released_as]


def _long_top_k_launches(entries: int, top_k: int) -> float:
    """Returns the launches that would take as long as one SM's search of a token's scores, past their first tile."""
    two_levels = entries / _TOP_K_GROUP + top_k * _TOP_K_GROUP  # the groups' maxima, and the best groups' members
    searched = entries if entries <= 2 * top_k * _TOP_K_GROUP else two_levels
    return _LAUNCHES_A_TILE * max(searched / _TOP_K_TILE - 1, 0)


def _mean_entries(batch: Batch, layer: LayerSpec) -> int:
    """Returns how many of the layer's compressed entries the middle one of a request's new tokens can see."""
    return (batch.context + batch.new_tokens // 2) // layer.ratio if layer.is_compressed else 0
