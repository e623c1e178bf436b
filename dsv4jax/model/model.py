"""DeepSeek-V4: the loop over layers, and the call on whole sequences."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32
from tokenizers import Tokenizer

from dsv4jax.cache.batch import AttentionMetadata, Batch, address
from dsv4jax.cache.cache import Cache
from dsv4jax.config import DRAFTER, SPARSE_RATIO, Config
from dsv4jax.model.attention import Attention
from dsv4jax.model.drafter import Drafter, DSpark, Mtp
from dsv4jax.model.inputs import Rows, check_inputs
from dsv4jax.model.mhc import HyperConnection, spread
from dsv4jax.model.moe import MoE
from dsv4jax.model.parts import Linear, ModelContext, StepOptions, Weights
from dsv4jax.model.sequences import Output, Wanted, run_sequences
from dsv4jax.parallel.placement import Placement
from pallas_kernels.mhc import Residual

# The list holds each layer's index, and its place among the layers of its ratio. Carried rather than sliced from a
# table, they are ready before an iteration's first kernel. A barrier keeps XLA from deriving them from its counter.
type _Carry = tuple[Residual, Cache, list[tuple[Array, Array]], _Taps]
type _Taps = dict[int, Array]  # by layer, the mean of the streams that enter it


class StepResult(NamedTuple):
    hidden: Float[Array, "tokens hidden"]  # collapsed and normalised, ready for `Model.logits`
    experts: Int32[Array, "layers tokens k"]
    cache: Cache
    streams: Float[Array, "layers+1 tokens streams hidden"] | None = None  # these three if a `Probe` asks
    rows: Int32[Array, "sparse_layers tokens entries"] | None = None
    features: Float[Array, "tokens n hidden"] | None = None


class Model(nnx.Module):
    """Made by `dsv4jax.load`."""

    def __init__(
        self,
        setup: ModelContext,
        weights: Weights,
        tokenizer: Tokenizer | None = None,
        placement: Placement | None = None,
    ):
        self.setup, self.tokenizer = setup, tokenizer
        self.embed = nnx.Param(weights["embed"])
        self.hc_attn = HyperConnection(setup, weights, "hc_attn")
        self.attn = Attention(setup, weights)
        self.hc_ffn = HyperConnection(setup, weights, "hc_ffn")
        self.ffn = MoE(setup, weights, placement)
        self.hc_head = HyperConnection(setup, weights, "hc_head")
        self.head = Linear(setup, weights["head"])
        own = {path.removeprefix(DRAFTER): weight for path, weight in weights.items() if path.startswith(DRAFTER)}
        kinds: dict[str, type[Drafter]] = {"mtp": Mtp, "dspark": DSpark}
        self.drafter = kinds[setup.config.drafter](setup, own) if setup.config.drafter else None

    @property
    def config(self) -> Config:
        return self.setup.config

    def __call__(
        self,
        tokens: Rows,
        lengths: Rows | None = None,
        *,
        experts: Rows | None = None,
        selections: Rows | None = None,
        return_streams: bool = False,
        return_experts: bool = False,
        return_selections: bool = False,
        return_drafts: bool = False,
    ) -> Output:
        """The logits that follow every token. Works under `jit` and `grad`; sequences are dealt out over the mesh.

        Args:
            tokens: int[batch, length], or a list of sequences of any lengths.
            lengths: int[batch]; what follows a sequence's length is ignored.
            experts: replaces the router's choices, and is shaped as in `Output`. A token with -1 is routed as usual.
            selections: replaces the indexer's choices, and is shaped as in `Output`.
            return_drafts: also runs the drafter after every token but a sequence's last, given the token that follows.
        """
        if return_drafts and self.drafter is None:
            raise ValueError("return_drafts needs a model that was loaded with its drafter")
        inputs = check_inputs(self.config, tokens, lengths, experts, selections)
        wanted = Wanted(return_streams, return_experts, return_selections, return_drafts)
        if inputs.tokens.size:
            return run_sequences(self, inputs, wanted)
        one = run_sequences.eval_shape(self, check_inputs(self.config, [[0]], None, None, None), wanted)
        return jax.tree.map(lambda x: jnp.zeros(inputs.tokens.shape + x.shape[2:], x.dtype), one)

    def step(self, batch: Batch, cache: Cache, probe: StepOptions | None = None) -> StepResult:
        """Runs one device's tokens through every layer. Call it inside `shard_map` over the model's mesh."""
        with jax.named_scope("addresses"):
            heads = self.config.num_attention_heads // self.setup.topology.tp_size
            at, cache = address(self.config, batch, cache, self.setup.backend, heads)
        ratios, records, probe = self.config.ratios, [], probe or StepOptions()
        residual = spread(self.embedding(batch.tokens), self.config.hc_mult)
        targets = (self.config.dspark_target_layer_ids or ()) if probe.keep_features else ()
        taps = {layer + 1: jnp.zeros_like(residual.branch) for layer in targets}
        for first, pattern, repeats in repeating_runs(ratios):
            places = [(i, ratios[:i].count(ratios[i])) for i in range(first, first + len(pattern))]
            carry = residual, cache, jax.tree.map(jnp.int32, places), taps
            tapped = {n: (n - first) % len(pattern) for n in taps if 0 <= n - first < repeats * len(pattern)}
            layers: Callable[..., Any] = functools.partial(self._layers, at, pattern, tapped, probe)
            if probe.for_gradients and self.setup.backend.name == "xla":
                layers = jax.checkpoint(layers)  # or a gradient would keep every layer's weights, expanded
            (residual, cache, _, taps), record = lax.scan(layers, carry, length=repeats)
            records.append(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), record))
        with jax.named_scope("mhc"):
            residual = self.hc_head(residual, 0)
        if probe.keep_streams:
            records.append((None, residual.streams[None], None))
        experts, *optional = ([x for x in kind if x is not None] for kind in zip(*records, strict=True))
        streams, rows = (jnp.concatenate(arrays) if arrays else None for arrays in optional)
        features = residual.streams if probe.keep_features else None
        if targets:
            taps[len(ratios)] = residual.streams.mean(1)
            features = jnp.stack([taps[layer + 1] for layer in targets], 1)
        return StepResult(residual.branch, jnp.concatenate(experts), cache, streams, rows, features)

    def embedding(self, tokens: Int32[Array, "tokens"]) -> Float[Array, "tokens hidden"]:
        table, topology = self.embed[...], self.setup.topology
        if topology.tp_size == 1:
            return table[tokens]
        own = tokens - topology.tp_rank() * len(table)
        return topology.all_reduce(jnp.where(((own >= 0) & (own < len(table)))[:, None], table[own], 0))

    def logits(self, hidden: Float[Array, "tokens hidden"]) -> Float32[Array, "tokens vocabulary"]:
        with jax.named_scope("head"):
            return self.setup.topology.all_gather(self.head(hidden, 0, dtype=jnp.float32))

    def _layers(
        self,
        at: AttentionMetadata,
        ratios: Sequence[int],
        tapped: dict[int, int],
        probe: StepOptions,
        carry: _Carry,
        _: None,
    ) -> tuple[_Carry, tuple[Array | None, ...]]:
        """Also returns each layer's experts, and whichever of its streams and selected rows the probe keeps.

        `tapped` gives the place in `ratios` of each layer to tap.
        """
        (residual, cache, places, taps), following = carry, []
        chosen, streams, selected = [], [], []
        for index, (ratio, (layer, nth)) in enumerate(zip(ratios, places, strict=True)):
            with jax.named_scope("mhc"):
                residual = self.hc_attn(residual, layer)
            here = [n for n, place in tapped.items() if place == index]
            taps = taps | {n: jnp.where(layer == n, residual.streams.mean(1), taps[n]) for n in here}
            given = probe.rows[nth] if ratio == SPARSE_RATIO and probe.rows is not None else None
            y, cache, rows = self.attn(residual.branch, at, cache, ratio, layer, nth, given)
            streams += [residual.streams] if probe.keep_streams else []
            selected += [rows] if probe.keep_rows and ratio == SPARSE_RATIO and rows is not None else []
            with jax.named_scope("mhc"):
                residual = self.hc_ffn(residual._replace(branch=y), layer)
            given = None if probe.experts is None else probe.experts[layer]
            y, experts = self.ffn(residual.branch, at.token_ids, layer, given)
            residual = residual._replace(branch=y)
            chosen.append(experts)
            following.append((layer + len(ratios), nth + ratios.count(ratio)))
        record = tuple(jnp.stack(kind) if kind else None for kind in (chosen, streams, selected))
        return (residual, cache, lax.optimization_barrier(following), taps), record


def repeating_runs(ratios: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """Cuts the layers into (first layer, pattern, repeats), so that compile time does not grow with depth."""
    first = 0
    while first < len(ratios):
        rest = ratios[first:]
        pattern, repeats = rest[:1], 1
        for period in range(1, len(rest) // 2 + 1):
            count = 1
            while rest[count * period : (count + 1) * period] == rest[:period]:
                count += 1
            if (count - 1) * period > (repeats - 1) * len(pattern):
                pattern, repeats = rest[:period], count
        yield first, pattern, repeats
        first += repeats * len(pattern)
