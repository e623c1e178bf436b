"""One decoder layer: attention and then the MoE, each wrapped in a hyper-connection.

It is a function and not a module, because each of its modules holds the weights of every layer. The model and both
drafters run it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import chex
import jax
from jaxtyping import Array, Float, Int32

from dsv4jax.config.layers import LayerSpec
from dsv4jax.model.hook import Edit
from dsv4jax.model.indexer import Selection, with_width
from dsv4jax.model.mhc import HyperConnection
from dsv4jax.model.stack import LayerIndex
from pallas_kernels.mhc import Residual


class Sublayers(Protocol):
    """The modules of a layer. `attn` is called as `Attention` is, and `ffn` as `MoE` is."""

    @property
    def hc_attn(self) -> HyperConnection: ...

    @property
    def attn(self) -> Callable[..., tuple[Array, Any, Selection | None]]: ...

    @property
    def hc_ffn(self) -> HyperConnection: ...

    @property
    def ffn(self) -> Callable[..., tuple[Array, Array]]: ...


class StepMetadata(Protocol):
    """What a layer knows of the step. The block reads the token ids, and hands the whole to `attn`."""

    @property
    def token_ids(self) -> Int32[Array, "tokens"]: ...


class Hooks(NamedTuple):
    """The ways in which a caller can watch or steer a layer.

    Attributes:
        tap: Is applied to the residual streams that enter the layer.
        selected_rows: Replaces the indexer's selection.
        experts: Replaces the router's choices.
        edit: Replaces the output of each sub-layer.
    """

    tap: Callable[[Float[Array, "tokens streams hidden"]], Any] | None = None
    selected_rows: Int32[Array, "tokens entries"] | None = None
    experts: Int32[Array, "tokens k"] | None = None
    edit: Edit | None = None


class BlockOutput[Cache](NamedTuple):
    """What a layer returns.

    Attributes:
        residual: The streams, with the MoE's output as a branch that the next hyper-connection writes back.
        cache: The cache, with this layer's keys written.
        tapped: What `Hooks.tap` returned.
        selection: The entries that each token read, if they are a selection. Otherwise it is the one that was shared.
        experts: The routed experts that each token chose.
        moe_input: What the router and the experts have read.
        attention_output: What attention has written to the streams. The MoE's output is `residual.branch`.
    """

    residual: Residual
    cache: Cache
    tapped: Any
    selection: Selection | None
    experts: Int32[Array, "tokens k"]
    moe_input: Float[Array, "tokens hidden"]
    attention_output: Float[Array, "tokens hidden"]


def block[Cache](
    sublayers: Sublayers,
    residual: Residual,
    cache: Cache,
    *,
    meta: StepMetadata,
    spec: LayerSpec,
    index: LayerIndex,
    shared: Selection | None = None,
    hooks: Hooks | None = None,
) -> BlockOutput[Cache]:
    """Runs one layer.

    Args:
        sublayers: The owner of the layer's modules: the model or a drafter.
        residual: The output of the layer before.
        cache: The state that attention updates.
        meta: The step's metadata.
        spec: What kind of layer this is.
        index: Where its weights and caches lie in their stacks.
        shared: The `selection` of the layer before, in a model whose layers share it.
        hooks: What to read from the layer, or to impose on it.
    """
    hooks = hooks or Hooks()
    tokens, _, hidden = residual.streams.shape
    chex.assert_shape(residual.branch, (tokens, hidden))
    chex.assert_shape(meta.token_ids, (tokens,))

    with jax.named_scope("mhc"):
        residual = sublayers.hc_attn(residual, index.layer, quantize=True)
    tapped = hooks.tap(residual.streams) if hooks.tap else None
    attention_output, cache, selection = sublayers.attn(
        residual.branch,
        cache,
        meta=meta,
        spec=spec,
        index=index,
        selected_rows=hooks.selected_rows,
        shared=shared,
        quantized=residual.quantized,
    )
    if hooks.edit:
        attention_output = hooks.edit(attention_output, "attn", index.layer)
    if shared is not None:
        selection = selection or shared
        selection = selection._replace(rows=with_width(selection.rows, shared.rows.shape[1]))

    with jax.named_scope("mhc"):
        residual = sublayers.hc_ffn(residual._replace(branch=attention_output), index.layer, quantize=True)
    moe_output, experts = sublayers.ffn(
        residual.branch, meta.token_ids, index.layer, given=hooks.experts, quantized=residual.quantized
    )
    if hooks.edit:
        moe_output = hooks.edit(moe_output, "ffn", index.layer)
    return BlockOutput(
        residual=residual._replace(branch=moe_output, quantized=None),
        cache=cache,
        tapped=tapped,
        selection=selection,
        experts=experts,
        moe_input=residual.branch,
        attention_output=attention_output,
    )
