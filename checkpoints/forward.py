"""The model's forward pass over packed rows, in dense products.

`model(tokens)` gathers keys and visits experts one by one, which suits a large model and makes a tiny one wait on
scatters. It also hides the two things that the recipe trains on: the indexer's scores and attention's weights. This
file runs the same modules with masks instead; `train.py` checks that both give the same logits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32

from checkpoints.text import BLOCK
from dsv4jax.config import SPARSE_RATIO
from dsv4jax.model.compressor import CompressedAttention, Compressor
from dsv4jax.model.drafter import Mtp
from dsv4jax.model.mhc import spread
from dsv4jax.model.model import Model
from dsv4jax.model.rope import rotation_at
from pallas_kernels.gemm.reference import swiglu
from pallas_kernels.mhc import Residual
from pallas_kernels.pools import IndexPool, LatentPool
from pallas_kernels.rotary import hadamard, norm, rms, rotate
from pallas_kernels.router import route

_MASKED, _GUIDED_HEADS = -1e30, 4

type Layers = Model | Mtp


class Tokens(NamedTuple):
    ids: Int32[Array, "rows length"]
    positions: Int32[Array, "rows length"]
    sources: Int32[Array, "rows length"]  # as in `Rows`
    select: Bool[Array, ""]  # whether attention reads only what the indexer picks, or still every entry


class Trace(NamedTuple):
    residual: Residual  # after the collapse: `streams` feeds the MTP layer, and `branch` the head
    sparse_losses: Float32[Array, "2 rows length"]  # of the indexer, and of attention's aim at `sources`
    expert_load: Float32[Array, "layers experts"]


def forward(model: Layers, residual: Residual, tokens: Tokens) -> Trace:
    sparse_losses, loads = jnp.zeros((2, *tokens.ids.shape)), []
    for layer in range(model.setup.config.num_hidden_layers):
        residual = model.hc_attn(residual, layer)
        y, loss = _attention(model, residual.branch, tokens, layer)
        residual = model.hc_ffn(residual._replace(branch=y), layer)
        y, load = _experts(model, residual.branch, tokens.ids.ravel(), layer)
        residual, sparse_losses = residual._replace(branch=y), sparse_losses + loss
        loads.append(load)
    return Trace(model.hc_head(residual, 0), sparse_losses, jnp.stack(loads))


def both_passes(model: Model, tokens: Tokens, dtype: DTypeLike) -> tuple[Trace, Trace]:
    """The model's, which predicts the next token, and the MTP layer's, which predicts the one after."""
    assert isinstance(model.drafter, Mtp)
    embedded = model.embedding(tokens.ids.ravel()).astype(dtype)
    main = forward(model, spread(embedded, model.config.hc_mult), tokens)
    return main, forward(model.drafter, model.drafter.join(main.residual.streams, jnp.roll(embedded, -1, 0)), tokens)


def logits_of(model: Model, ids: Int32[Array, "rows length"]) -> Float32[Array, "tokens vocabulary"]:
    """What `model(ids)` computes, for a model with dense weights."""
    tokens = Tokens(ids, jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape), jnp.full_like(ids, -1), jnp.array(True))
    trace = forward(model, spread(model.embed[ids.ravel()], model.setup.config.hc_mult), tokens)
    return model.logits(trace.residual.branch)


def _dot(formula: str, *operands: Array) -> Array:
    return jnp.einsum(formula, *operands, preferred_element_type=jnp.float32)


def _cached(model: Layers, x: Array) -> Array:
    return LatentPool(x, None, model.setup.quantize_cache, model.setup.config.qk_rope_head_dim).round(x)


def _indexed(model: Layers, x: Array) -> Array:
    return IndexPool(x, None, True).round(hadamard(x)) if model.setup.quantize_cache else x


def _attention(model: Layers, x: Float[Array, "tokens hidden"], tokens: Tokens, layer: int) -> tuple[Array, Array]:
    c, attn, (rows, length) = model.setup.config, model.attn, tokens.ids.shape
    ratio, eps, heads, width = c.ratios[layer], c.rms_norm_eps, c.num_attention_heads, c.head_dim
    rotation = rotation_at(c, tokens.positions.ravel(), compressed=bool(ratio))
    latent, key = jnp.split(attn.wq_a_wkv(x, layer), [c.q_lora_rank], -1)
    latent = norm(latent, attn.q_norm[layer], eps)
    q = rotate(rms(attn.wq_b(latent, layer).reshape(-1, heads, width), eps), rotation).astype(x.dtype)
    key = _cached(model, rotate(norm(key, attn.kv_norm[layer], eps), rotation)).reshape(rows, -1, BLOCK, width)

    # A block of queries finds its windows in its own block of keys and the one before.
    keys = jnp.concatenate([jnp.roll(key, 1, 1), key], 2)
    back = jnp.arange(BLOCK)[:, None] + BLOCK - jnp.arange(2 * BLOCK)
    mask = (back >= 0) & (back < c.sliding_window) & (back <= tokens.positions.reshape(rows, -1, BLOCK, 1))
    if ratio:
        far, nth = attn.long_range[str(ratio)], c.ratios[:layer].count(ratio)
        projected = far.projection(x, nth, dtype=jnp.float32)
        entries = _cached(model, _compress(model, far.compressor, projected, tokens, nth, x.dtype))
        entries = entries.reshape(rows, 1, -1, width)
        ago = jnp.arange(length)[:, None] - jnp.arange(0, length, ratio)  # since the entry's first token
        read = visible = (ago >= ratio - 1) & (ago <= tokens.positions[..., None])
        if ratio == SPARSE_RATIO:
            scores = jnp.where(visible, _index_scores(model, far, x, latent, rotation, tokens, nth), _MASKED)
            best = lax.top_k(lax.stop_gradient(scores), c.index_topk)[1]
            holds_fact = tokens.sources[..., None] // ratio == jnp.arange(scores.shape[-1])
            read = visible & (~tokens.select | holds_fact | (best[..., None] == jnp.arange(scores.shape[-1])).any(-2))
        keys = jnp.concatenate([keys, entries.repeat(keys.shape[1], 1)], 2)
        mask = jnp.concatenate([mask, read.reshape(*mask.shape[:3], -1)], -1)

    logits = _dot("rbthd,rbkd->rbthk", q.reshape(rows, -1, BLOCK, heads, width), keys) * width**-0.5
    logits = jnp.where(mask[:, :, :, None], logits, _MASKED)
    total = jnp.logaddexp(jax.nn.logsumexp(logits, -1), attn.attn_sink[layer])
    weights = jnp.exp(logits - total[..., None])
    out = _dot("rbthk,rbkd->rbthd", weights.astype(x.dtype), keys).reshape(q.shape)
    out = rotate(out, rotation, inverse=True).astype(x.dtype).reshape(len(x), c.o_groups, -1)
    y = attn.wo_b(attn.wo_a(out, layer).reshape(len(x), -1), layer)
    if ratio != SPARSE_RATIO:
        return y, jnp.zeros(())
    # The indexer learns to predict attention. A token counts by how much of its attention leaves the window.
    target = lax.stop_gradient(weights[..., 2 * BLOCK :].mean(3)).reshape(scores.shape)
    indexer_loss = -jnp.where(visible, target * jax.nn.log_softmax(scores), 0).sum(-1)
    # One entry in hundreds gives too faint a gradient to be found in minutes, so some heads are told where to look.
    log_weights = (logits - total[..., None])[..., :_GUIDED_HEADS, 2 * BLOCK :].mean(3).reshape(scores.shape)
    return y, jnp.stack([indexer_loss, -jnp.where(holds_fact, log_weights, 0).sum(-1)])


def _compress(model: Layers, own: Compressor, projected: Array, tokens: Tokens, nth: int, dtype: jnp.dtype) -> Array:
    (ratio, channels), width = own.ape[nth].shape, own.norm[nth].shape[0]
    columns = projected[:, own.first_column : own.first_column + 2 * channels]
    values, gates = jnp.split(columns.reshape(-1, ratio, 2 * channels), 2, -1)
    gates, starts = gates + own.ape[nth], tokens.positions.ravel()[::ratio]
    if channels > width:
        earlier = jnp.where(starts[:, None, None] > 0, jnp.roll(gates[..., :width], 1, 0), _MASKED)
        gates = jnp.concatenate([earlier, gates[..., width:]], 1)
        values = jnp.concatenate([jnp.roll(values[..., :width], 1, 0), values[..., width:]], 1)
    pooled = (jax.nn.softmax(gates, 1) * values).sum(1).astype(dtype)
    rotation = rotation_at(model.setup.config, starts, compressed=True)
    return rotate(norm(pooled, own.norm[nth], model.setup.config.rms_norm_eps), rotation)


def _index_scores(
    model: Layers, far: CompressedAttention, x: Array, latent: Array, rotation: Array, tokens: Tokens, nth: int
) -> Float32[Array, "rows length entries"]:
    """Its inputs are detached, so that the indexer's loss trains the indexer alone."""
    c, shape, (x, latent) = model.setup.config, tokens.ids.shape, lax.stop_gradient((x, latent))
    heads, width, projected = c.index_n_heads, c.index_head_dim, far.projection(x, nth, dtype=jnp.float32)
    keys = _indexed(model, _compress(model, far.index_compressor, projected, tokens, nth, x.dtype))
    q = _indexed(model, rotate(far.index_wq_b(latent, nth).reshape(-1, heads, width), rotation))
    head_weights = projected[:, c.compressor_columns(SPARSE_RATIO) :][:, :heads] * (heads * width) ** -0.5
    products = _dot("rthd,red->rthe", q.reshape(*shape, heads, width), keys.reshape(shape[0], -1, width))
    return (jax.nn.relu(products) * head_weights.reshape(*shape, heads, 1)).sum(2)


def _experts(model: Layers, x: Float[Array, "tokens hidden"], ids: Array, layer: int) -> tuple[Array, Array]:
    """Every expert takes every token."""
    c, ffn, limit = model.setup.config, model.ffn, model.setup.swiglu_limit
    logits, scale = ffn.gate(x, layer, dtype=jnp.float32), c.routed_scaling_factor
    chosen, weights = route(logits, ids, ffn.tid2eid[...], ffn.bias[...], layer, scale=scale, backend="xla")
    picks = jax.nn.one_hot(chosen, c.n_routed_experts)
    w13, w2 = (linear.stack.values[layer].astype(x.dtype) for linear in (ffn.w13, ffn.w2))
    gate, up = jnp.split(jnp.einsum("td,efd->tef", x, w13).astype(jnp.float32), 2, -1)
    hidden = swiglu(gate, up, limit) * (picks * weights[..., None]).sum(1)[..., None]
    shared = ffn.shared_w2(ffn.shared_w13(x, layer, swiglu_limit=limit), layer)
    return (_dot("tef,edf->td", hidden.astype(x.dtype), w2) + shared).astype(x.dtype), picks.mean((0, 1))
