"""Turns a rank's program into one over the whole mesh. It needs only shapes, so it allocates nothing."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from dsv4jax.engine.buckets import Bucket
from dsv4jax.engine.contract import Limits
from dsv4jax.engine.device.state import State
from dsv4jax.engine.runner.programs import (
    Buffer,
    Program,
    ProgramKey,
    empty_state,
    program_name,
    step_key,
    step_programs,
)
from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import BY_REQUEST, EXPERT, partition_specs
from pallas_kernels import overlap
from pallas_kernels.backend import Backend

logger = logging.getLogger(__name__)

# Dependent launch shortens a step of 1 token by 6% and one of 16 by 3%, but lengthens one of 128 by 3%.
MAX_DEPENDENT_LAUNCH_TOKENS = 32


def starts_early(backend: Backend, tokens: int) -> bool:
    """Returns whether a GPU program of this many tokens a rank uses dependent launch."""
    return backend.name == "pallas" and overlap.SUPPORTED and 0 < tokens <= MAX_DEPENDENT_LAUNCH_TOKENS


def lower_step(model: Model, limits: Limits, tokens: int, *, context_parallel: bool = False) -> jax.stages.Lowered:
    """Lowers the step as an engine would, without making one.

    Args:
        model: Its weights may be `ShapeDtypeStruct`s, and its mesh may hold compile-only devices.
        limits: The engine's sizes, as from `plan_limits`.
        tokens: The bucket, which is the number of tokens on each DP rank.
        context_parallel: Whether it is the step that can split a prompt over the ranks.
    """
    key = step_key(Bucket(tokens, context_parallel))
    program = step_programs(model.setup, limits, tokens, context_parallel=context_parallel)[key]
    return ProgramTracer(model, limits).trace(key, program).lower()


class ProgramTracer:
    """Traces programs for one model and one set of limits.

    Every traced program has the signature `(weights, state, spent, reads, packed) -> (state, for_host, writes)`.
    `weights` are the model's leaves, and `reads` and `writes` are lists of intermediates. `spent` holds the buffers of
    the last `writes`, which are donated to the new ones.
    """

    def __init__(self, model: Model, limits: Limits):
        self.mesh = model.setup.mesh
        self._setup = model.setup
        if model.setup.on_gpu and model.setup.backend.name == "pallas" and not overlap.SUPPORTED:
            logger.warning("Decoding is slower on JAX %s, which has no dependent launch: install 0.12", jax.__version__)
        leaves, self._structure = jax.tree.flatten(model)
        self._weight_specs = jax.tree.leaves(partition_specs(model))
        self.weights = list(map(self._abstract_weight, leaves, self._weight_specs))

        zeros = functools.partial(empty_state, model.setup, limits)
        self._state_specs = jax.eval_shape(zeros).specs()
        self.make_state = jax.jit(self._on_each_device(zeros, (), self._state_specs))
        self.state = jax.tree.map(self._abstract, self.make_state.eval_shape(), self._state_specs)

    def compile_options(self, program: Program, *, graph_collectives: bool) -> dict[str, str | bool] | None:
        """Returns the argument of `Lowered.compile` for the program."""
        setup = self._setup
        # Otherwise the indexer runs on XLA, in loops whose lengths depend on the data and so cannot be unrolled.
        has_only_kernels = setup.quantize_cache and setup.dtype == jnp.bfloat16
        one_graph = starts_early(setup.backend, program.tokens) and has_only_kernels
        return compile_options(graph_collectives, one_graph=one_graph) if setup.on_gpu else None

    def trace(self, key: ProgramKey, program: Program) -> jax.stages.Traced:
        """Traces `program` over the mesh."""
        several_hosts = self.mesh.is_multi_process
        is_early = self._setup.on_gpu and starts_early(self._setup.backend, program.tokens)

        def run(weights: list[jax.Array], state: State, _spent: Any, reads: list[jax.Array], packed: Any) -> Any:
            keywords = {buffer.name: array for buffer, array in zip(program.reads, reads, strict=True)}
            if program.needs_model:
                keywords["model"] = jax.tree.unflatten(self._structure, weights)
            with overlap.dependent_launch() if is_early else contextlib.nullcontext():
                outputs = program.function(state, *_unpack_input(program, packed), **keywords)
            chex.assert_trees_all_equal_shapes_and_dtypes(outputs.state, state)  # or its donation would be lost
            for_host = _gather_from_ranks(outputs.for_host) if several_hosts else outputs.for_host
            return outputs.state, for_host, [getattr(outputs.intermediates, buffer.name) for buffer in program.writes]

        run.__name__ = program_name(key)
        weight_specs = self._weight_specs if program.needs_model else []
        sharded = self._on_each_device(
            run,
            in_specs=(weight_specs, self._state_specs, BY_REQUEST, BY_REQUEST, input_spec(program)),
            out_specs=(self._state_specs, PartitionSpec() if several_hosts else BY_REQUEST, BY_REQUEST),
        )
        packed = None
        if program.padding is not None:
            packed = self._abstract(program.as_argument(program.padding), input_spec(program))
        # The spent buffers are never read, and without `keep_unused` JAX would drop them instead of donating them.
        return jax.jit(sharded, donate_argnums=(1, 2), keep_unused=True).trace(
            self.weights if program.needs_model else [],
            self.state,
            self._abstract_buffers(program.writes),
            self._abstract_buffers(program.reads),
            packed,
        )

    def _on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _abstract(self, like: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(self.mesh, spec))

    def _abstract_buffers(self, buffers: Sequence[Buffer]) -> list[jax.ShapeDtypeStruct]:
        return [self._abstract(buffer, BY_REQUEST) for buffer in buffers]

    def _abstract_weight(self, leaf: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        # A training step may have left a weight split in another way. The program then takes it as it is.
        if isinstance(leaf, jax.Array) and leaf.committed:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        return self._abstract(leaf, spec)


def input_spec(program: Program) -> PartitionSpec:
    """Returns how the program's input is split over the mesh."""
    return PartitionSpec() if program.replicated else BY_REQUEST


def _unpack_input(program: Program, packed: jax.Array | None) -> list[Any]:
    """Returns the arguments that follow the state: this rank's input, or nothing."""
    if packed is None:
        return []
    return [packed if program.layout is None else program.layout.unpack(packed)]


def _gather_from_ranks[T](outputs: T) -> T:
    """Brings every rank's outputs to every device, so that host 0 can read them. One all-gather carries them all."""
    arrays, structure = jax.tree.flatten(outputs)
    if not arrays:
        return outputs
    gathered = lax.all_gather(jnp.concatenate([array.astype(jnp.int32).ravel() for array in arrays]), EXPERT)
    pieces = jnp.split(gathered, list(itertools.accumulate(array.size for array in arrays[:-1])), axis=1)
    whole = [piece.reshape(-1, *own.shape[1:]).astype(own.dtype) for own, piece in zip(arrays, pieces, strict=True)]
    return jax.tree.unflatten(structure, whole)
