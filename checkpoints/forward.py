"""The model's forward pass over packed rows, in dense GEMMs, for training nano.

`model(tokens)` gathers keys and visits experts one by one, which suits a large model and makes a tiny one wait on
scatters. It also hides the two things that the recipe trains on: the indexer's scores and attention's weights. This
file runs the model's own block and weights, with an attention and an MoE that use masks instead.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32

from checkpoints.text import BLOCK
from dsv4jax.config.layers import LayerSpec
from dsv4jax.model.attention import Attention
from dsv4jax.model.block import block
from dsv4jax.model.compressed_attention import CompressedAttention
from dsv4jax.model.compressor import Compressor
from dsv4jax.model.context import ModelContext
from dsv4jax.model.drafter import Mtp
from dsv4jax.model.mhc import HyperConnection, initial_residual
from dsv4jax.model.model import Model
from dsv4jax.model.moe import MoE
from dsv4jax.model.rope import rotation_at
from dsv4jax.model.stack import LayerIndex, layer_index
from pallas_kernels.gemm.reference import swiglu
from pallas_kernels.mhc import Residual
from pallas_kernels.pools import IndexPool, LatentPool, Layer
from pallas_kernels.rotary import hadamard, norm, rms, rotate
from pallas_kernels.router import route

_MASKED = -1e30
_GUIDED_HEADS = 4
_WINDOW_KEYS = 2 * BLOCK  # A block of queries finds its sliding windows in its own block of keys and the one before.

type Losses = Float32[Array, "2 rows length"]  # Of the indexer, and of attention's aim at `Tokens.sources`.


class Tokens(NamedTuple):
    """Rows that each hold several conversations. The length is a multiple of `BLOCK`.

    Attributes:
        ids: The token ids.
        positions: Each token's position within its conversation.
        sources: As in `text.Rows`.
        select: Whether attention reads only what the indexer selects, or still reads every entry.
    """

    ids: Int32[Array, "rows length"]
    positions: Int32[Array, "rows length"]
    sources: Int32[Array, "rows length"]
    select: Bool[Array, ""]

    @property
    def token_ids(self) -> Int32[Array, "tokens"]:
        """The ids as one flat batch, as the block takes them."""
        return self.ids.ravel()


class Trace(NamedTuple):
    """The result of a forward pass.

    Attributes:
        residual: The state after the final collapse. Its `streams` feed the MTP layer, and its `branch` the head.
        sparse_losses: The losses of the layers that have an indexer, summed over those layers.
        expert_load: The share of each layer's choices that went to each expert.
    """

    residual: Residual
    sparse_losses: Losses
    expert_load: Float32[Array, "layers experts"]


class _DenseSublayers(NamedTuple):
    hc_attn: HyperConnection
    attn: Callable[..., tuple[Array, Losses, None]]
    hc_ffn: HyperConnection
    ffn: Callable[..., tuple[Array, Array]]


def forward(model: Model | Mtp, residual: Residual, tokens: Tokens) -> Trace:
    """Runs the layers of the model or of its drafter. The losses travel where a served model has its KV cache."""
    config = model.setup.config
    sublayers = _DenseSublayers(
        hc_attn=model.hc_attn,
        attn=functools.partial(_attention, model.attn),
        hc_ffn=model.hc_ffn,
        ffn=functools.partial(_moe, model.ffn),
    )
    losses = jnp.zeros((2, *tokens.ids.shape))
    loads = []
    for spec in config.layers:
        output = block(sublayers, residual, losses, meta=tokens, spec=spec, index=layer_index(config.layers, spec))
        residual, losses = output.residual, output.cache
        loads.append(jax.nn.one_hot(output.experts, config.n_routed_experts).mean((0, 1)))
    return Trace(model.hc_head(residual, 0), losses, jnp.stack(loads))


def both_passes(model: Model, tokens: Tokens, dtype: DTypeLike) -> tuple[Trace, Trace]:
    """Returns the model's pass, which predicts the next token, and the MTP layer's, which predicts the one after."""
    assert isinstance(model.drafter, Mtp)
    embedded = model.embedding(tokens.token_ids).astype(dtype)
    main = forward(model, initial_residual(embedded, model.config.hc_mult), tokens)
    mtp_input = model.drafter.layer_input(main.residual.streams, jnp.roll(embedded, -1, 0))
    return main, forward(model.drafter, mtp_input, tokens)


def logits_of(model: Model, ids: Int32[Array, "rows length"]) -> Float32[Array, "tokens vocabulary"]:
    """Returns what `model(ids)` computes, for a model with dense weights."""
    tokens = Tokens(
        ids=ids,
        positions=jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape),
        sources=jnp.full_like(ids, -1),
        select=jnp.array(True),
    )
    trace = forward(model, initial_residual(model.embedding(tokens.token_ids), model.config.hc_mult), tokens)
    return model.logits(trace.residual.branch)


def _attention(
    attn: Attention,
    x: Float[Array, "tokens hidden"],
    losses: Losses,
    *,
    meta: Tokens,
    spec: LayerSpec,
    index: LayerIndex,
    selected_rows: None,
    shared: None,
) -> tuple[Float[Array, "tokens hidden"], Losses, None]:
    """Stands in for `Attention.__call__`. In the einsums, r is a row, b a block, t a token, h a head and k a key."""
    config = attn.setup.config
    rows = len(meta.ids)
    heads = config.num_attention_heads
    width = config.head_dim
    eps = config.rms_norm_eps
    rotation = rotation_at(config, meta.positions.ravel(), spec.rope)

    latent, key = jnp.split(attn.wq_a_wkv(x, index.layer), [config.q_lora_rank], axis=-1)
    latent = norm(latent, attn.q_norm[index.layer], eps)
    queries = rotate(rms(attn.wq_b(latent, index.layer).reshape(-1, heads, width), eps), rotation).astype(x.dtype)
    key = _as_cached(attn.setup, rotate(norm(key, attn.kv_norm[index.layer], eps), rotation))
    key_blocks = key.reshape(rows, -1, BLOCK, width)
    keys = jnp.concatenate([jnp.roll(key_blocks, 1, axis=1), key_blocks], axis=2)
    distance = jnp.arange(BLOCK)[:, None] + BLOCK - jnp.arange(_WINDOW_KEYS)
    in_conversation = distance <= meta.positions.reshape(rows, -1, BLOCK, 1)
    mask = (distance >= 0) & (distance < config.sliding_window) & in_conversation

    if spec.is_compressed:
        long_range = attn.long_range[str(spec.ratio)]
        assert isinstance(long_range, CompressedAttention)
        projected = long_range.projection(x, index.cache, dtype=jnp.float32)
        entries = _compress(long_range.compressor, projected, meta, layer=index.cache, dtype=x.dtype)
        entries = _as_cached(attn.setup, entries).reshape(rows, 1, -1, width)
        visible = _visible_entries(meta, spec.ratio)
        is_read = visible
        if spec.has_indexer:
            scores = _index_scores(long_range, x, latent, rotation=rotation, tokens=meta, index=index)
            scores = jnp.where(visible, scores, _MASKED)
            entry_numbers = jnp.arange(scores.shape[-1])
            _, best = lax.top_k(lax.stop_gradient(scores), config.index_topk)
            is_selected = (best[..., None] == entry_numbers).any(-2)
            holds_fact = meta.sources[..., None] // spec.ratio == entry_numbers
            is_read = visible & (~meta.select | holds_fact | is_selected)
        keys = jnp.concatenate([keys, entries.repeat(keys.shape[1], axis=1)], axis=2)
        mask = jnp.concatenate([mask, is_read.reshape(*mask.shape[:3], -1)], axis=-1)

    logits = _einsum("rbthd,rbkd->rbthk", queries.reshape(rows, -1, BLOCK, heads, width), keys) * width**-0.5
    logits = jnp.where(mask[:, :, :, None], logits, _MASKED)
    log_weights = logits - jnp.logaddexp(jax.nn.logsumexp(logits, -1), attn.attn_sink[index.layer])[..., None]
    attended = _einsum("rbthk,rbkd->rbthd", jnp.exp(log_weights).astype(x.dtype), keys).reshape(queries.shape)
    attended = rotate(attended, rotation, inverse=True).astype(x.dtype).reshape(len(x), config.o_groups, -1)
    output = attn.wo_b(attn.wo_a(attended, index.layer).reshape(len(x), -1), index.layer)
    if spec.has_indexer:
        losses += _sparse_losses(log_weights[..., _WINDOW_KEYS:], scores, visible=visible, holds_fact=holds_fact)
    return output, losses, None


def _visible_entries(tokens: Tokens, ratio: int) -> Bool[Array, "rows length entries"]:
    """Returns which entries of its row each token can see: the finished ones of its own conversation."""
    length = tokens.ids.shape[1]
    since_first_token = jnp.arange(length)[:, None] - jnp.arange(0, length, ratio)
    return (since_first_token >= ratio - 1) & (since_first_token <= tokens.positions[..., None])


def _sparse_losses(
    log_weights: Float32[Array, "rows blocks block heads entries"],
    scores: Float32[Array, "rows length entries"],
    *,
    visible: Bool[Array, "rows length entries"],
    holds_fact: Bool[Array, "rows length entries"],
) -> Losses:
    # The indexer learns to predict attention. A token counts by how much of its attention leaves the window.
    target = lax.stop_gradient(jnp.exp(log_weights).mean(3)).reshape(scores.shape)
    indexer_loss = -jnp.where(visible, target * jax.nn.log_softmax(scores), 0).sum(-1)
    # One entry in hundreds gives too faint a gradient to be found in minutes, so some heads are told where to look.
    guided = log_weights[..., :_GUIDED_HEADS, :].mean(3).reshape(scores.shape)
    aim_loss = -jnp.where(holds_fact, guided, 0).sum(-1)
    return jnp.stack([indexer_loss, aim_loss])


def _compress(
    compressor: Compressor, projected: Array, tokens: Tokens, *, layer: Layer, dtype: DTypeLike
) -> Float[Array, "entries width"]:
    config = compressor.setup.config
    ape = compressor.ape[layer]
    gain = compressor.norm[layer]
    ratio, channels = ape.shape
    width = len(gain)
    columns = projected[:, compressor.first_column : compressor.first_column + 2 * channels]
    values, gates = jnp.split(columns.reshape(-1, ratio, 2 * channels), 2, axis=-1)
    gates += ape
    first_positions = tokens.positions.ravel()[::ratio]
    if channels > width:  # Each entry also pools the group before its own, unless it starts a conversation.
        earlier_gates = jnp.where(first_positions[:, None, None] > 0, jnp.roll(gates[..., :width], 1, axis=0), _MASKED)
        gates = jnp.concatenate([earlier_gates, gates[..., width:]], axis=1)
        values = jnp.concatenate([jnp.roll(values[..., :width], 1, axis=0), values[..., width:]], axis=1)
    pooled = (jax.nn.softmax(gates, axis=1) * values).sum(1).astype(dtype)
    return rotate(norm(pooled, gain, config.rms_norm_eps), rotation_at(config, first_positions, "compressed"))


def _index_scores(
    long_range: CompressedAttention, x: Array, latent: Array, *, rotation: Array, tokens: Tokens, index: LayerIndex
) -> Float32[Array, "rows length entries"]:
    """Returns the indexer's scores. Its inputs are detached, so that its loss trains the indexer alone."""
    setup = long_range.setup
    indexer = long_range.indexer
    heads = setup.config.index_n_heads
    width = setup.config.index_head_dim
    rows, length = tokens.ids.shape
    x, latent = lax.stop_gradient((x, latent))

    projected = long_range.projection(x, index.cache, dtype=jnp.float32)
    keys = _compress(long_range.index_compressor, projected, tokens, layer=index.cache, dtype=x.dtype)
    keys = _as_indexed(setup, keys).reshape(rows, -1, width)
    queries = rotate(indexer.wq_b(latent, index.indexer).reshape(-1, heads, width), rotation)
    queries = _as_indexed(setup, queries).reshape(rows, length, heads, width)
    head_weights = projected[:, indexer.first_column : indexer.first_column + heads] * (heads * width) ** -0.5
    similarities = jax.nn.relu(_einsum("rthd,red->rthe", queries, keys))
    return (similarities * head_weights.reshape(rows, length, heads, 1)).sum(2)


def _moe(
    ffn: MoE, x: Float[Array, "tokens hidden"], token_ids: Int32[Array, "tokens"], layer: Layer, *, given: None
) -> tuple[Float[Array, "tokens hidden"], Int32[Array, "tokens k"]]:
    """Stands in for `MoE.__call__`. Every expert takes every token, with a weight of 0 if it was not chosen."""
    config = ffn.setup.config
    experts, weights = route(
        ffn.gate(x, layer, dtype=jnp.float32),
        token_ids,
        table=ffn.tid2eid[...],
        bias=ffn.bias[...],
        layer=layer,
        scale=config.routed_scaling_factor,
        backend="xla",
    )
    weight_by_expert = (jax.nn.one_hot(experts, config.n_routed_experts) * weights[..., None]).sum(1)
    w13 = ffn.w13.stack.values[layer].astype(x.dtype)
    w2 = ffn.w2.stack.values[layer].astype(x.dtype)
    gate, up = jnp.split(jnp.einsum("td,efd->tef", x, w13).astype(jnp.float32), 2, axis=-1)
    hidden = swiglu(gate, up, ffn.setup.swiglu_limit) * weight_by_expert[..., None]
    routed = _einsum("tef,edf->td", hidden.astype(x.dtype), w2)
    return (routed + ffn.shared_expert(x, layer)).astype(x.dtype), experts


def _einsum(formula: str, *operands: Array) -> Array:
    return jnp.einsum(formula, *operands, preferred_element_type=jnp.float32)


def _as_cached(setup: ModelContext, keys: Array) -> Array:
    """Rounds attention's keys as the KV cache would."""
    return LatentPool(keys, None, setup.quantize_cache, setup.config.qk_rope_head_dim).round(keys)


def _as_indexed(setup: ModelContext, x: Array) -> Array:
    """Rounds the indexer's queries or keys as it would."""
    return IndexPool(x, None, True).round(hadamard(x)) if setup.quantize_cache else x
