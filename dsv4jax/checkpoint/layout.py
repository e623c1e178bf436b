"""Which of the release's tensors make up each of the model's weights."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from dsv4jax.config import DRAFTER, SPARSE_RATIO, Config
from pallas_kernels.gemm import Format

ROW_MULTIPLE = 128  # a compressor's projection is padded with zero rows to whole kernel tiles


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One weight of the model: for each of `layers`, its `parts` joined along their first axis."""

    path: str
    kind: Literal["float32", "ids", "embedding", "matrix"]
    parts: dict[str, tuple[int, ...]]  # release name, with {l} and {e} for layer and expert, to shape
    layers: Sequence[int] = (0,)
    released_as: Format = "dense"
    experts: int = 0  # a matrix per expert
    groups: int = 0  # the rows are cut into this many matrices
    padding: int = 0  # rows

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """Of one layer's parts once joined."""
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes) + self.padding, *shapes[0][1:])


def weight_specs(c: Config) -> Iterator[WeightSpec]:
    hidden, layers = c.hidden_size, range(c.num_hidden_layers)
    yield WeightSpec("embed", "embedding", {"embed.weight": (c.vocab_size, hidden)})
    yield WeightSpec("head", "matrix", {"head": (c.vocab_size, hidden)})
    for path, prefix, norm in (
        ("hc_attn", "layers.{l}.", "attn_norm"),
        ("hc_ffn", "layers.{l}.", "ffn_norm"),
        ("hc_head", "", "norm"),
    ):
        where, outputs, scales = (layers, (2 + c.hc_mult) * c.hc_mult, 3) if prefix else (range(1), c.hc_mult, 1)
        for name, shape in (("fn", (outputs, c.hc_mult * hidden)), ("base", (outputs,)), ("scale", (scales,))):
            yield WeightSpec(f"{path}.{name}", "float32", {f"{prefix}{path}_{name}": shape}, where)
        yield WeightSpec(f"{path}.norm", "float32", {f"{prefix}{norm}.weight": (hidden,)}, where)
    yield from _attention(c, "layers.{l}.attn", layers)
    for ratio, compressed in c.compressed_layers.items():
        yield from _long_range(c, "layers.{l}.attn", compressed, ratio)
    yield from _moe(c, "layers.{l}.ffn", layers)
    if c.drafter:
        yield from (dataclasses.replace(stack, path=DRAFTER + stack.path) for stack in _drafter(c))


def _drafter(c: Config) -> Iterator[WeightSpec]:
    hidden, last = c.hidden_size, f"mtp.{c.draft_layers.num_hidden_layers - 1}."
    for stack in weight_specs(c.draft_layers):
        if stack.path not in ("embed", "head"):  # it borrows the model's
            names = (n.replace("layers.", "mtp.") if n.startswith("layers.") else last + n for n in stack.parts)
            yield dataclasses.replace(stack, parts=dict(zip(names, stack.parts.values(), strict=True)))
    if c.drafter == "mtp":
        for source in "eh":
            yield WeightSpec(f"{source}_proj", "matrix", {f"mtp.0.{source}_proj": (hidden, hidden)}, released_as="fp8")
            yield WeightSpec(f"{source}norm", "float32", {f"mtp.0.{source}norm.weight": (hidden,)})
        return
    assert c.dspark_target_layer_ids and c.dspark_markov_rank
    taps, rank = len(c.dspark_target_layer_ids), c.dspark_markov_rank
    yield WeightSpec("main_proj", "matrix", {"mtp.0.main_proj": (hidden, taps * hidden)}, released_as="fp8")
    yield WeightSpec("main_norm", "float32", {"mtp.0.main_norm.weight": (hidden,)})
    yield WeightSpec("markov_w1", "embedding", {f"{last}markov_head.markov_w1.weight": (c.vocab_size, rank)})
    yield WeightSpec("markov_w2", "matrix", {f"{last}markov_head.markov_w2": (c.vocab_size, rank)})
    yield WeightSpec("confidence", "float32", {f"{last}confidence_head.proj.weight": (1, hidden + rank)})


def _attention(c: Config, name: str, layers: Sequence[int]) -> Iterator[WeightSpec]:
    hidden, width, rank = c.hidden_size, c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
    latents = {f"{name}.wq_a": (c.q_lora_rank, hidden), f"{name}.wkv": (c.head_dim, hidden)}
    yield WeightSpec("attn.wq_a_wkv", "matrix", dict(latents), layers, "fp8")
    yield WeightSpec("attn.q_norm", "float32", {f"{name}.q_norm.weight": (c.q_lora_rank,)}, layers)
    yield WeightSpec("attn.kv_norm", "float32", {f"{name}.kv_norm.weight": (c.head_dim,)}, layers)
    yield WeightSpec("attn.wq_b", "matrix", {f"{name}.wq_b": (width, c.q_lora_rank)}, layers, "fp8")
    yield WeightSpec("attn.attn_sink", "float32", {f"{name}.attn_sink": (c.num_attention_heads,)}, layers)
    yield WeightSpec(
        "attn.wo_a", "matrix", {f"{name}.wo_a": (rank, width // c.o_groups)}, layers, "fp8", groups=c.o_groups
    )
    yield WeightSpec("attn.wo_b", "matrix", {f"{name}.wo_b": (hidden, rank)}, layers, "fp8")


def _long_range(c: Config, name: str, layers: Sequence[int], ratio: int) -> Iterator[WeightSpec]:
    path, compressors = f"attn.long_range.{ratio}", [("compressor", f"{name}.compressor", c.head_dim)]
    if ratio == SPARSE_RATIO:
        compressors.append(("index_compressor", f"{name}.indexer.compressor", c.index_head_dim))
    projection: dict[str, tuple[int, ...]] = {}
    for ours, theirs, width in compressors:
        channels = c.span(ratio) // ratio * width
        projection |= {f"{theirs}.{matrix}": (channels, c.hidden_size) for matrix in ("wkv", "wgate")}
        yield WeightSpec(f"{path}.{ours}.ape", "float32", {f"{theirs}.ape": (ratio, channels)}, layers)
        yield WeightSpec(f"{path}.{ours}.norm", "float32", {f"{theirs}.norm.weight": (width,)}, layers)
    if ratio == SPARSE_RATIO:
        projection[f"{name}.indexer.weights_proj"] = (c.index_n_heads, c.hidden_size)
        queries = (c.index_n_heads * c.index_head_dim, c.q_lora_rank)
        yield WeightSpec(f"{path}.index_wq_b", "matrix", {f"{name}.indexer.wq_b": queries}, layers, "fp8")
    padding = -sum(rows for rows, _ in projection.values()) % ROW_MULTIPLE
    yield WeightSpec(f"{path}.projection", "matrix", projection, layers, padding=padding)


def _moe(c: Config, name: str, layers: Sequence[int]) -> Iterator[WeightSpec]:
    hidden, inner, experts = c.hidden_size, c.moe_intermediate_size, c.n_routed_experts
    table = (c.vocab_size, c.num_experts_per_tok)
    yield WeightSpec("ffn.gate", "matrix", {f"{name}.gate": (experts, hidden)}, layers)
    yield WeightSpec("ffn.tid2eid", "ids", {f"{name}.gate.tid2eid": table}, layers[: c.num_hash_layers])
    yield WeightSpec("ffn.bias", "float32", {f"{name}.gate.bias": (experts,)}, layers[c.num_hash_layers :])
    for matrices, shape in ((("w1", "w3"), (inner, hidden)), (("w2",), (hidden, inner))):
        path = "w" + "".join(matrix[1] for matrix in matrices)
        yield WeightSpec(
            f"ffn.shared_{path}", "matrix", {f"{name}.shared_experts.{m}": shape for m in matrices}, layers, "fp8"
        )
        routed = {f"{name}.experts.{{e}}.{m}": shape for m in matrices}
        yield WeightSpec(f"ffn.{path}", "matrix", dict(routed), layers, "mxfp4", experts=experts)
