"""`model(tokens)`: whole sequences as one step, over a cache of their own."""

import dataclasses
import functools
import logging
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.cache.batch import Batch
from dsv4jax.cache.cache import Cache, Capacity
from dsv4jax.cache.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.config import SPARSE_RATIO
from dsv4jax.model.inputs import Inputs
from dsv4jax.model.parts import Probe
from dsv4jax.parallel.mesh import BY_REQUEST, weight_specs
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


class Wanted(NamedTuple):
    streams: bool
    experts: bool
    selections: bool


@functools.partial(jax.jit, static_argnums=2)
def run_sequences(model: "Model", inputs: Inputs, wanted: Wanted) -> Output:
    if model.setup.backend.name == "xla":
        return _run(model, inputs, wanted)
    leaves, structure = jax.tree.flatten((model, inputs))

    @jax.custom_jvp
    def with_kernels(*leaves: Array) -> Output:
        model, inputs = jax.tree.unflatten(structure, leaves)
        return _run(model, inputs, wanted)

    @functools.partial(with_kernels.defjvp, symbolic_zeros=True)
    def with_reference(leaves: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Output, Output]:
        logger.warning(
            "The kernels have no gradients, so model(tokens) is differentiated on XLA, forward pass included"
        )
        # Frozen weights stay out of the differentiation, where each would cost a tangent of its own size.
        moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}

        def run(changed: dict[int, Array]) -> Output:
            model, inputs = jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])
            model.set_attributes(setup=dataclasses.replace(model.setup, backend=Backend("xla")))
            return _run(model, inputs, wanted)

        return jax.jvp(run, ({i: leaves[i] for i in moving},), (moving,))

    return with_kernels(*leaves)


def _run(model: "Model", inputs: Inputs, wanted: Wanted) -> Output:
    """Deals the sequences out over the mesh, with empty ones to fill the last device's share."""
    mesh, count = model.setup.mesh, len(inputs.tokens)
    inputs = jax.tree.map(lambda x: jnp.pad(x, [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1)), inputs)
    run = jax.shard_map(
        functools.partial(_on_device, wanted=wanted),
        mesh=mesh,
        in_specs=(weight_specs(model), BY_REQUEST),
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
    result = model.step(batch, cache, Probe(wanted.streams, wanted.selections, experts, rows))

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
    return output


def _tidy(entries: Array, visible: Array) -> Array:
    """Drops repeats and entries that lie ahead, and puts the rest first, as attention needs them."""
    entries = jnp.sort(jnp.where(entries < visible, entries, -1), descending=True)
    return jnp.sort(jnp.where(jnp.diff(entries, prepend=-1) == 0, -1, entries), descending=True)
