"""`model(tokens)`: whole sequences as one step, over a cache of their own."""

import dataclasses
import functools
import logging
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.cache.batch import Batch, window_writes
from dsv4jax.cache.cache import Cache, Capacity, latent_pool
from dsv4jax.config import SPARSE_RATIO
from dsv4jax.config.units import MAX_DRAFT_TOKENS, PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.model.drafter import Proposal, Start
from dsv4jax.model.inputs import Inputs
from dsv4jax.model.parts import StepOptions
from dsv4jax.parallel.mesh import BY_REQUEST, EXPERT, partition_specs
from pallas_kernels.backend import Backend

if TYPE_CHECKING:
    from dsv4jax.model.model import Model

logger = logging.getLogger(__name__)


class Output(NamedTuple):
    """Past a sequence's end, floats are 0 and ids are -1. What was not asked for is None."""

    logits: Float32[Array, "batch length vocabulary"]
    streams: Float[Array, "batch length layers+1 streams hidden"] | None = None  # before each layer, and after the last
    experts: Int32[Array, "batch length layers k"] | None = None
    selections: Int32[Array, "batch length sparse_layers index_topk"] | None = None  # entries, latest first, then -1
    draft_logits: Float32[Array, "batch length guesses vocabulary"] | None = None  # each given the likeliest before it
    draft_confidence: Float32[Array, "batch length guesses"] | None = None  # DSpark's, before any sigmoid


class Wanted(NamedTuple):
    streams: bool
    experts: bool
    selections: bool
    drafts: bool


@functools.partial(jax.jit, static_argnums=2)
def run_sequences(model: "Model", inputs: Inputs, wanted: Wanted) -> Output:
    if model.setup.backend.name == "xla":
        return _run(model, inputs, wanted)
    leaves, structure = jax.tree.flatten((model, inputs))

    # The kernels run outside this function, since JAX cannot lower their in-place writes inside a `custom_jvp`.
    @jax.custom_jvp
    def differentiable(output: Output, leaves: list[Array]) -> Output:
        return output

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def with_reference(primals: tuple[Output, list[Array]], tangents: tuple[Any, list[Any]]) -> tuple[Output, Output]:
        logger.warning(
            "The kernels have no gradients, so model(tokens) is differentiated on XLA, forward pass included"
        )
        # Frozen weights stay out of the differentiation, where each would cost a tangent of its own size.
        moving = {i: tangent for i, tangent in enumerate(tangents[1]) if not isinstance(tangent, SymbolicZero)}
        leaves = primals[1]

        def run(changed: dict[int, Array]) -> Output:
            model, inputs = jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])
            model.set_attributes(setup=dataclasses.replace(model.setup, backend=Backend("xla")))
            return _run(model, inputs, wanted)

        return jax.jvp(run, ({i: leaves[i] for i in moving},), (moving,))

    return differentiable(_run(*jax.lax.stop_gradient((model, inputs)), wanted), leaves)


def _run(model: "Model", inputs: Inputs, wanted: Wanted) -> Output:
    """Deals the sequences out over the mesh, with empty ones to fill the last device's share."""
    mesh, count = model.setup.mesh, len(inputs.tokens)
    inputs = jax.tree.map(lambda x: jnp.pad(x, [(0, -count % mesh.shape[EXPERT])] + [(0, 0)] * (x.ndim - 1)), inputs)
    run = jax.shard_map(
        functools.partial(_on_device, wanted=wanted),
        mesh=mesh,
        in_specs=(partition_specs(model), BY_REQUEST),
        out_specs=BY_REQUEST,
        check_vma=False,
    )
    return jax.tree.map(lambda x: x[:count], run(model, inputs))


def _on_device(model: "Model", inputs: Inputs, wanted: Wanted) -> Output:
    setup, config, (count, length) = model.setup, model.config, inputs.tokens.shape
    pages, blocks = -(-length // PAGE_TOKENS), -(-length // WINDOW_BLOCK_TOKENS)
    slots, places = jnp.divmod(jnp.arange(count * length), length)
    live = places < inputs.lengths[slots]
    batch = Batch(
        tokens=jnp.where(live, inputs.tokens.ravel(), 0),
        positions=jnp.where(live, places, -1),
        slots=slots,
        pages=slots * pages + places // PAGE_TOKENS,
        window_blocks=slots * blocks + places // WINDOW_BLOCK_TOKENS,
    )
    packed = setup.quantize_cache and setup.backend.name != "xla"
    capacity = Capacity(count, count * pages, count * blocks, length)
    cache = Cache.zeros(config, capacity, setup.dtype, quantized=setup.quantize_cache, packed=packed)

    def by_layer(x: Array) -> Array:
        return x.reshape(count * length, *x.shape[2:]).swapaxes(0, 1)

    def by_sequence(x: Array, fill: int) -> Array:
        return jnp.where(live.reshape(-1, *[1] * (x.ndim - 1)), x, fill).reshape(count, length, *x.shape[1:])

    # A sequence's pages are consecutive, so its entries are consecutive rows of the pool.
    entries_each = pages * PAGE_TOKENS // SPARSE_RATIO
    first_row, rows = slots[:, None] * entries_each, None
    if inputs.selections is not None:
        visible = (batch.positions[:, None] + 1) // SPARSE_RATIO
        entries = _tidy(by_layer(inputs.selections), visible)[..., :entries_each]
        rows = jnp.where(entries < 0, -1, first_row + entries)
    experts = None if inputs.experts is None else by_layer(inputs.experts)
    result = model.step(
        batch, cache, StepOptions(wanted.streams, wanted.selections, wanted.drafts, True, experts, rows)
    )

    output = Output(by_sequence(model.logits(result.hidden), 0))
    if result.streams is not None:
        output = output._replace(streams=by_sequence(result.streams.swapaxes(0, 1), 0))
    if wanted.experts:
        output = output._replace(experts=by_sequence(result.experts.swapaxes(0, 1), -1))
    if wanted.selections:
        rows = jnp.zeros((0, len(live), 0), jnp.int32) if result.rows is None else result.rows
        entries = jnp.sort(jnp.where(rows < 0, -1, rows - first_row), descending=True)
        entries = jnp.pad(entries, ((0, 0), (0, 0), (0, config.index_topk - rows.shape[2])), constant_values=-1)
        output = output._replace(selections=by_sequence(entries.swapaxes(0, 1), -1))
    if result.features is not None:
        followed = places + 1 < inputs.lengths[slots]
        batch = batch._replace(positions=jnp.where(followed, places, -1))
        proposal = _draft(model, batch, result.features, result.cache)
        logits, confidence = jax.tree.map(
            lambda x: by_sequence(jnp.where(followed, x.T, 0).T, 0), (proposal.logits, proposal.confidence)
        )
        output = output._replace(draft_logits=logits, draft_confidence=confidence)
    return output


def _draft(model: "Model", batch: Batch, features: Array, cache: Cache) -> Proposal:
    """Drafts from every token at once, as if each were the latest of a request."""
    assert model.drafter is not None
    config, pool, following = model.drafter.setup.config, cache.window, jnp.roll(batch.tokens, -1)
    rows, tokens = pool.data.shape[1], len(following)
    size = rows + tokens * MAX_DRAFT_TOKENS
    window = latent_pool(config, config.num_hidden_layers, size, model.setup.dtype, pool.quantized, pool.packed)
    window = model.drafter.observe(model, features, following, batch.positions, window_writes(batch), window)
    scratch = rows + jnp.arange(tokens) * MAX_DRAFT_TOKENS
    start = Start(batch.slots, batch.positions, scratch, following, features, jnp.zeros_like(following))
    cache = dataclasses.replace(cache, window=window)
    return model.drafter.propose(model, start, cache, lambda logits, _: logits.argmax(1))[0]


def _tidy(entries: Array, visible: Array) -> Array:
    """Drops repeats and entries that lie ahead, and puts the rest first, as attention needs them."""
    entries = jnp.sort(jnp.where(entries < visible, entries, -1), descending=True)
    return jnp.sort(jnp.where(jnp.diff(entries, prepend=-1) == 0, -1, entries), descending=True)
