"""Runs an engine's programs on this host's devices, and holds the state that they pass on."""

import dataclasses
import gc
import logging
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int, Int32

from dsv4jax.engine.contract import Limits, window_reach
from dsv4jax.engine.device.state import State
from dsv4jax.engine.runner.buffers import IntermediateBuffers, fence_off_holes
from dsv4jax.engine.runner.compile_cache import CompileCache
from dsv4jax.engine.runner.compiler import Compiler
from dsv4jax.engine.runner.gpu_memory import trim_pool
from dsv4jax.engine.runner.lowering import ProgramTracer, input_spec
from dsv4jax.engine.runner.programs import Program, ProgramKey, build_programs, num_top_logprobs
from dsv4jax.engine.runner.weights import ServedWeights, StagedWeights
from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.model.adapter_bank import Bank, bank_of
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import put

logger = logging.getLogger(__name__)

# Runs a named task on every host, and raises on all of them if it has failed on any.
type Together = Callable[[str, Callable[[], Any]], Any]


class Executor:
    """Launches programs in order. With several hosts each has an executor, and a transport keeps them in step.

    Args:
        model: The model to serve.
        limits: The engine's sizes.
        record_experts: Whether a step also returns the experts that its tokens chose.
        graph_collectives: Whether collectives are captured in CUDA graphs.
        bank: The named adapters, if the limits have places for some.
    """

    def __init__(
        self, model: Model, limits: Limits, *, record_experts: bool, graph_collectives: bool, bank: Bank | None = None
    ):
        self._setup = model.setup
        self._mesh = model.setup.mesh
        self._several_hosts = self._mesh.is_multi_process
        self._lock = threading.Lock()  # orders launches and changes of the weights
        self._settings = {
            "limits": limits,
            "sample rows": limits.rows,
            "slices": (limits.max_slices, window_reach(limits.window)),
            "top logprobs": num_top_logprobs(limits),
            "record_experts": record_experts,
            "compile options": compile_options(graph_collectives, one_graph=True),
        }

        self.weights = ServedWeights(model, bank)
        self._tracer = ProgramTracer(self.model, limits)
        self.programs = build_programs(model, limits, record_experts)
        self.compiler = Compiler(self._tracer, self.programs, graph_collectives=graph_collectives)

        # A model of shapes alone can only be compiled, for which the shapes of the KV cache are enough.
        abstract = isinstance(jax.tree.leaves(model)[0], jax.ShapeDtypeStruct)
        self.state: State = self._tracer.state if abstract else self._tracer.make_state()
        self._fences = fence_off_holes(self._mesh) if self._setup.on_gpu else []
        self.intermediates = IntermediateBuffers(self._mesh)
        self._default_inputs = {
            key: self._to_devices(program, np.array(program.padding, order="C"))
            for key, program in self.programs.items()
            if program.optional_input
        }

    @property
    def model(self) -> Model:
        """A model that shares the weights which are being served."""
        return self.weights.model

    def default_input(self, key: ProgramKey) -> jax.Array:
        """Returns the padding of a program whose input is optional, as it lies on the devices."""
        return self._default_inputs[key]

    def run(self, key: ProgramKey, packed: Int32[np.ndarray | jax.Array, "..."] | None = None) -> Any:
        """Queues a program, after compiling it if need be, and returns its outputs for the host without waiting."""
        executable = self.compiler.executable(key)
        program = self.programs[key]
        argument: np.ndarray | jax.Array | None
        if packed is None:
            argument = self._default_inputs.get(key)
        elif isinstance(packed, jax.Array):
            argument = packed
        elif self._several_hosts:
            argument = self._to_devices(program, packed)
        else:
            argument = program.as_argument(packed)  # the executable copies it to the devices with less overhead
        with self._lock:
            weights = self.weights.leaves if program.needs_model else []
            spent = self.intermediates.get(program.writes)
            reads = self.intermediates.get(program.reads)
            self.state, for_host, writes = executable(weights, self.state, spent, reads, argument)
            self.intermediates.replace(program.writes, writes)
        return for_host

    def swap_weights(self, staged: StagedWeights) -> None:
        """Changes every weight between two launches."""
        with self._lock:
            self.weights.swap(staged)

    def move_experts(self, layer: int, experts: Int[np.ndarray, "devices expert_slots"]) -> list[jax.Array]:
        """Queues a move of one layer's experts between two launches, and returns arrays that are ready when it ends."""
        with self._lock:
            return self.weights.move_experts(layer, experts)

    def sleep(self, level: int, together: Together) -> None:
        """Frees the state and the weights. At level 1, the weights are copied to host memory first."""
        on_host = together("copy the weights to its memory", self.weights.copy_to_host) if level == 1 else {}
        with self._lock:
            self.weights.release(on_host)
            self.state = self._tracer.state._replace(expert_counts=jax.block_until_ready(self.state.expert_counts))
            self.intermediates.arrays.clear()
        gc.collect()  # a model that was dropped may be waiting for it
        if self._setup.on_gpu:
            together("release its GPU memory", lambda: list(map(trim_pool, self._mesh.local_devices)))

    def wake_up(self, tags: Collection[str], together: Together) -> None:
        """Takes back the memory for the `weights`, the `kv_cache` or both. What fails to wake is still asleep."""
        if "weights" in tags:
            self.swap_weights(together("copy the weights to its devices", self.weights.stage_from_host))
        if "kv_cache" in tags and isinstance(self.state.hidden, jax.ShapeDtypeStruct):  # a failed sleep has kept it
            state = together("allocate the KV cache", lambda: jax.block_until_ready(self._tracer.make_state()))
            self.state = state._replace(expert_counts=self.state.expert_counts)

    def compile_all(self, keys: Iterable[ProgramKey], progress: bool, cache_dir: Path | None = None) -> None:
        """Compiles these programs on this host.

        Args:
            keys: Keys of `programs`.
            progress: Whether to show a progress bar.
            cache_dir: The folder of the compile cache, if there is one.
        """
        tables = self.model.host_tables.values()
        if cache_dir is not None and not all(table.is_read_in_place(self._setup.backend) for table in tables):
            logger.info("Only JAX's own cache can keep programs that read Engram's tables by a callback")
            cache_dir = None
        if cache_dir is not None and self.model.hook is not None:
            logger.info("Only JAX's own cache can keep programs that have a hook, since its code is not in the key")
            cache_dir = None
        cache = None
        if cache_dir is not None:
            addresses = [array.ctypes.data for table in tables for array in table.rows]  # constants of the programs
            cache = CompileCache(cache_dir, self._mesh, f"{self.description()} {addresses}")
        self.compiler.compile_all(keys, progress, cache)

    def compile_expert_move(self) -> None:
        """Compiles what `move_experts` runs, which would otherwise compile while it holds up the steps."""
        bank = bank_of(self.model)
        self.model.ffn.compile_move_experts(bank and bank.routed)

    def text(self, key: ProgramKey) -> str:
        """Returns the optimised HLO of a program."""
        return self.compiler.executable(key).as_text() or ""

    def description(self) -> str:
        """Returns the settings that shape the programs. It holds no path, so it is the same on hosts that agree."""
        backend = self._setup.backend
        setup = dataclasses.replace(self._setup, backend=dataclasses.replace(backend, tuning_table=None))
        tuning_table = Path(backend.tuning_table).read_bytes() if backend.tuning_table else None
        shard_shapes = [
            array.sharding.shard_shape(array.shape)
            for array in jax.tree.leaves((self._tracer.weights, self._tracer.state))
        ]
        return repr((setup, tuning_table, self.weights.signature, shard_shapes, self._settings))

    def _to_devices(self, program: Program, packed: np.ndarray) -> jax.Array:
        return put(program.as_argument(packed), NamedSharding(self._mesh, input_spec(program)))
