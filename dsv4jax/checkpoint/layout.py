"""Says which of the release's tensors make up each of the model's weights.

A weight's path is a file format: it is a key in Orbax checkpoints, and a target for LoRA.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from dsv4jax.config import DRAFTER, CacheGroup, Config
from pallas_kernels.gemm import BLOCK, Format

ROW_MULTIPLE = 128  # a narrow projection is padded with zero rows to whole kernel tiles

type Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One weight of the model. It stacks, for each of `layers`, its `parts` joined along their first axis.

    Attributes:
        path: Where the weight is in the model, as in `attn.wq_b`.
        kind: A `matrix` is packed for the GEMM kernels. A `table` is one of Engram's. The others are plain arrays.
        parts: Maps release names to shapes. A name has `{l}` for the layer and `{e}` for the expert. A matrix's name
            leaves out the suffixes of its tensors, such as `.weight` and `.scale`.
        layers: The layers that have the weight.
        released_as: The format of a matrix in DeepSeek's release.
        experts: If above 0, each of this many experts has a matrix.
        groups: If above 0, the rows are cut into this many matrices.
        padding: The number of zero rows after the last part.
        over_vocabulary: Whether the weight is one large table, with a row for each token.
    """

    path: str
    kind: Literal["float32", "ids", "embedding", "matrix", "table"]
    parts: dict[str, Shape]
    layers: Sequence[int] = (0,)
    released_as: Format = "dense"
    experts: int = 0
    groups: int = 0
    padding: int = 0
    over_vocabulary: bool = False

    @property
    def layer_shape(self) -> Shape:
        """Gives the shape of one layer's parts once they are joined. For experts, it is that of one expert."""
        shapes = list(self.parts.values())
        rows = sum(shape[0] for shape in shapes) + self.padding
        return (rows, *shapes[0][1:])


def weight_specs(config: Config) -> Iterator[WeightSpec]:
    """Yields every weight of the model, and of its drafter if it has one."""
    table = (config.vocab_size, config.hidden_size)
    yield WeightSpec("embed", "embedding", {"embed.weight": table}, over_vocabulary=True)
    yield WeightSpec("head", "matrix", {"head": table}, over_vocabulary=True)
    yield from _stack_of_layers(config, layer="layers.{l}.", top="")
    yield from _engram(config)
    if config.drafter:
        for spec in _drafter(config):
            yield dataclasses.replace(spec, path=DRAFTER + spec.path)


def _array(path: str, name: str, shape: Shape, *, layers: Sequence[int] = (0,)) -> WeightSpec:
    return WeightSpec(path, "float32", {name: shape}, layers=layers)


def _fp8(
    config: Config, path: str, parts: dict[str, Shape], *, layers: Sequence[int] = (0,), groups: int = 0
) -> WeightSpec:
    format: Format = "fp8" if config.architecture.fp8_block == BLOCK else "fp8_32"
    return WeightSpec(path, "matrix", parts, layers=layers, released_as=format, groups=groups)


def _padded(path: str, parts: dict[str, Shape], *, layers: Sequence[int]) -> WeightSpec:
    padding = -sum(rows for rows, _ in parts.values()) % ROW_MULTIPLE
    return WeightSpec(path, "matrix", parts, layers=layers, padding=padding)


def _stack_of_layers(config: Config, *, layer: str, top: str) -> Iterator[WeightSpec]:
    """Yields the weights of the layers, whose names begin with `layer`, and of the final collapse, with `top`."""
    layers = range(config.num_hidden_layers)
    yield from _hyper_connection(config, "hc_attn", prefix=layer, norm="attn_norm", layers=layers)
    yield from _hyper_connection(config, "hc_ffn", prefix=layer, norm="ffn_norm", layers=layers)
    yield from _hyper_connection(config, "hc_head", prefix=top, norm="norm", layers=range(1))
    yield from _attention(config, f"{layer}attn")
    long_range = _shared_attention if config.architecture.shares_caches else _compressed_attention
    for group in config.cache_groups.values():
        yield from long_range(config, f"{layer}attn", group)
    yield from _moe(config, f"{layer}ffn")


def _drafter(config: Config) -> Iterator[WeightSpec]:
    """Yields the drafter's own weights. It borrows the model's embedding and head."""
    hidden = config.hidden_size
    last = f"mtp.{config.draft_layers.num_hidden_layers - 1}."
    yield from _stack_of_layers(config.draft_layers, layer="mtp.{l}.", top=last)
    if config.drafter == "mtp":
        for projection, norm in (("e_proj", "enorm"), ("h_proj", "hnorm")):
            yield _fp8(config, projection, {f"mtp.0.{projection}": (hidden, hidden)})
            yield _array(norm, f"mtp.0.{norm}.weight", (hidden,))
        return
    assert config.dspark_target_layer_ids and config.dspark_markov_rank
    features = len(config.dspark_target_layer_ids) * hidden
    table = (config.vocab_size, config.dspark_markov_rank)
    yield _fp8(config, "main_proj", {"mtp.0.main_proj": (hidden, features)})
    yield _array("main_norm", "mtp.0.main_norm.weight", (hidden,))
    embedding, head = ("embed", "head") if config.is_v41 else ("markov_w1", "markov_w2")
    yield WeightSpec("markov_w1", "embedding", {f"{last}markov_head.{embedding}.weight": table}, over_vocabulary=True)
    yield WeightSpec("markov_w2", "matrix", {f"{last}markov_head.{head}": table}, over_vocabulary=True)
    yield _array("confidence", f"{last}confidence_head.proj.weight", (1, hidden + config.dspark_markov_rank))


def _hyper_connection(
    config: Config, path: str, *, prefix: str, norm: str, layers: Sequence[int]
) -> Iterator[WeightSpec]:
    streams = config.hc_mult
    only_reads = path == "hc_head"  # the others also have weights to write the streams, and a matrix to mix them
    outputs = streams if only_reads else (2 + streams) * streams
    shapes = {"fn": (outputs, streams * config.hidden_size), "base": (outputs,), "scale": (1 if only_reads else 3,)}
    if only_reads and config.architecture.delays_read:
        shapes = {}
    for name, shape in shapes.items():
        yield _array(f"{path}.{name}", f"{prefix}{path}_{name}", shape, layers=layers)
    yield _array(f"{path}.norm", f"{prefix}{norm}.weight", (config.hidden_size,), layers=layers)


def _attention(config: Config, name: str) -> Iterator[WeightSpec]:
    layers = range(config.num_hidden_layers)
    hidden = config.hidden_size
    all_heads = config.num_attention_heads * config.head_dim
    output_rank = config.o_groups * config.o_lora_rank
    latents: dict[str, Shape] = {f"{name}.wq_a": (config.q_lora_rank, hidden), f"{name}.wkv": (config.head_dim, hidden)}
    wo_a = (output_rank, all_heads // config.o_groups)
    yield _fp8(config, "attn.wq_a_wkv", latents, layers=layers)
    yield _array("attn.q_norm", f"{name}.q_norm.weight", (config.q_lora_rank,), layers=layers)
    yield _array("attn.kv_norm", f"{name}.kv_norm.weight", (config.head_dim,), layers=layers)
    yield _fp8(config, "attn.wq_b", {f"{name}.wq_b": (all_heads, config.q_lora_rank)}, layers=layers)
    yield _array("attn.attn_sink", f"{name}.attn_sink", (config.num_attention_heads,), layers=layers)
    yield _fp8(config, "attn.wo_a", {f"{name}.wo_a": wo_a}, layers=layers, groups=config.o_groups)
    yield _fp8(config, "attn.wo_b", {f"{name}.wo_b": (hidden, output_rank)}, layers=layers)


def _compressed_attention(config: Config, name: str, group: CacheGroup) -> Iterator[WeightSpec]:
    path = f"attn.long_range.{group.ratio}"
    layers = group.layers
    compressors = [(f"{path}.compressor", f"{name}.compressor", config.head_dim)]
    if group.has_index_keys:
        compressors.append((f"{path}.index_compressor", f"{name}.indexer.compressor", config.index_head_dim))

    # Everything that reads the layer's input is joined into one GEMM.
    projection: dict[str, Shape] = {}
    for own_path, own_name, width in compressors:
        channels = 2 * width if group.overlap else width
        projection[f"{own_name}.wkv"] = (channels, config.hidden_size)
        projection[f"{own_name}.wgate"] = (channels, config.hidden_size)
        yield _array(f"{own_path}.ape", f"{own_name}.ape", (group.ratio, channels), layers=layers)
        yield _array(f"{own_path}.norm", f"{own_name}.norm.weight", (width,), layers=layers)
    if group.has_index_keys:
        projection[f"{name}.indexer.weights_proj"] = (config.index_n_heads, config.hidden_size)
        queries = (config.index_n_heads * config.index_head_dim, config.q_lora_rank)
        yield _fp8(config, f"{path}.index_wq_b", {f"{name}.indexer.wq_b": queries}, layers=layers)
    yield _padded(f"{path}.projection", projection, layers=layers)


def _shared_attention(config: Config, name: str, group: CacheGroup) -> Iterator[WeightSpec]:
    path = f"attn.long_range.{group.ratio}"
    hidden = config.hidden_size
    width = config.head_dim
    sources = group.layers
    matrices = ("wkv", "wgate") if group.has_gates else ("wkv",)
    projection: dict[str, Shape] = {f"{name}.compressor.{matrix}": (width, hidden) for matrix in matrices}
    yield _padded(f"{path}.projection", projection, layers=sources)
    yield _array(f"{path}.norm", f"{name}.compressor.norm.weight", (width,), layers=sources)
    yield WeightSpec(f"{path}.index_wk", "matrix", {f"{name}.indexer.wk": (config.index_head_dim, width)}, sources)
    yield _array(f"{path}.index_norm", f"{name}.indexer.k_norm.weight", (config.index_head_dim,), layers=sources)

    indexers = tuple(layer.index for layer in config.layers if layer.has_indexer and layer.ratio == group.ratio)
    heads = config.index_n_heads
    queries = (heads * config.index_head_dim, config.q_lora_rank)
    yield _fp8(config, f"{path}.index_wq_b", {f"{name}.indexer.wq_b": queries}, layers=indexers)
    yield _padded(f"{path}.index_weights", {f"{name}.indexer.weights_proj": (heads, hidden)}, layers=indexers)


def _engram(config: Config) -> Iterator[WeightSpec]:
    if config.engram is None:
        return
    name = "layers.{l}.engram"
    layers = tuple(config.engram_rows)
    width = config.engram.head_dim
    keys_and_value = ((config.hc_mult + 1) * config.hidden_size, config.engram.columns * width)
    yield _fp8(config, "engram.wkv", {f"{name}.wkv": keys_and_value}, layers=layers)
    for gain in ("q_weight", "k_weight"):
        yield _array(f"engram.{gain}", f"{name}.{gain}", (config.hc_mult, config.hidden_size), layers=layers)
    for layer, rows in config.engram_rows.items():  # The tables differ in length, so they are not stacked.
        yield WeightSpec(f"engram.tables.{layer}", "table", {f"{name}.embed": (rows, width)}, layers=(layer,))


def _moe(config: Config, name: str) -> Iterator[WeightSpec]:
    layers = range(config.num_hidden_layers)
    by_hash = tuple(layer.index for layer in config.layers if layer.router == "hash")
    by_score = tuple(layer.index for layer in config.layers if layer.router == "score")
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    experts = config.n_routed_experts
    table = (config.vocab_size, config.num_experts_per_tok)
    yield WeightSpec("ffn.gate", "matrix", {f"{name}.gate": (experts, hidden)}, layers=layers)
    yield WeightSpec("ffn.tid2eid", "ids", {f"{name}.gate.tid2eid": table}, layers=by_hash)
    yield _array("ffn.bias", f"{name}.gate.bias", (experts,), layers=by_score)
    for path, matrices, shape in (("w13", ("w1", "w3"), (inner, hidden)), ("w2", ("w2",), (hidden, inner))):
        shared: dict[str, Shape] = {f"{name}.shared_experts.{matrix}": shape for matrix in matrices}
        routed: dict[str, Shape] = {f"{name}.experts.{{e}}.{matrix}": shape for matrix in matrices}
        yield _fp8(config, f"ffn.shared_{path}", shared, layers=layers)
        yield WeightSpec(f"ffn.{path}", "matrix", routed, layers=layers, released_as="mxfp4", experts=experts)
