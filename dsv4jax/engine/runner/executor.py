"""Compiles the engine's programs over the mesh, and holds the state that they pass on."""

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Int

from dsv4jax.engine.device.step import State
from dsv4jax.engine.runner.compile_cache import CompileCache, program_name
from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import BY_EXPERT, BY_REQUEST, partition_specs, put
from dsv4jax.progress import progress_bar

_HOLE_BYTES = 2**18


class Program(NamedTuple):
    """`function([model,] state, *inputs) -> (state, *outputs)`, as one device runs it."""

    function: Callable[..., tuple[Any, ...]]
    inputs: tuple[Any, ...]  # global shapes, or arrays
    input_spec: PartitionSpec = BY_REQUEST
    outputs: int = 1
    needs_model: bool = False
    read: tuple[int, ...] = (0,)  # the outputs that the host reads
    reused: Mapping[int, jax.ShapeDtypeStruct] = {}  # outputs that the next program with the same one overwrites


class Executor:
    def __init__(
        self, model: Model, make_state: Callable[[], State], programs: dict[Hashable, Program], graph_collectives: bool
    ):
        self._options = compile_options(graph_collectives)
        self._setup, self._mesh, self._programs = model.setup, model.setup.mesh, programs
        # Flattening the model at every call would cost more host time than the dispatch.
        self._weights, self._structure = jax.tree.flatten(model)
        self._given, self._lock = model, threading.Lock()  # the lock orders steps and moves of experts
        self._partition_specs = jax.tree.leaves(partition_specs(model))
        self._state_specs = jax.eval_shape(make_state).specs()
        self._executables: dict[Hashable, jax.stages.Compiled] = {}
        self._reused: dict[tuple[int, jax.ShapeDtypeStruct], jax.Array] = {}
        self.state: State = jax.jit(self._on_each_device(make_state, (), self._state_specs))()
        self._fences = self._fence_off_holes() if self._setup.on_gpu else []

    def __call__(self, key: Hashable, *inputs: Any) -> list[jax.Array]:
        """Queues a program, compiling it first if warm-up has not."""
        if key not in self._executables:
            self._executables[key] = self._compile(self.lower(key))
        program = self._programs[key]
        with self._lock:
            weights = self._weights if program.needs_model else []
            spent = [self._spent(*output) for output in program.reused.items()]
            self.state, *outputs = self._executables[key](weights, self.state, spent, *inputs)
            self._reused |= {(index, shape): outputs[index] for index, shape in program.reused.items()}
        return outputs

    @property
    def follows(self) -> bool:
        """Whether another host decides what runs."""
        return False

    def follow(self) -> None:
        raise ValueError("follow is for the other hosts of a mesh that has several")

    def release(self) -> None:
        """Ends the other hosts' `follow`."""

    def constant(self, array: np.ndarray) -> jax.Array:
        """An input that stays on the devices."""
        return put(array, NamedSharding(self._mesh, BY_REQUEST))

    @property
    def model(self) -> Model:
        return jax.tree.unflatten(self._structure, self._weights)

    def place(self, layer: int, experts: Int[np.ndarray, "devices places"]) -> None:
        """Rearranges one layer's experts between two programs, and waits for that."""
        with self._lock:
            model = self.model
            model.ffn.place(layer, experts)
            self._weights = jax.tree.leaves(model)
            if self._given.setup.mesh == self._mesh:  # then the arrays that are gone were its own
                given, moved = self._given.ffn, model.ffn
                given.w13, given.w2, given.routes = moved.w13, moved.w2, moved.routes
            moved_last = model.ffn.w2.stack
        jax.block_until_ready(moved_last)

    def text(self, key: Hashable) -> str:
        """The HLO of a program that has been compiled."""
        return self._executables[key].as_text() or ""

    def set_weights(self, model: Model) -> None:
        """Later programs run on the weights of `model`, all at once. If they do not fit, nothing changes."""
        for name, old in vars(self._setup.config).items():
            if (new := getattr(model.config, name)) != old:
                raise ValueError(f"the model has {name}={new}, but the engine was compiled for {old}")
        held, given = _describe(self.model), _describe(model)
        for path in sorted(held.keys() | given.keys()):
            if (new := given.get(path, "absent")) != (old := held.get(path, "absent")):
                raise ValueError(f"{path} is {new} in the model, but {old} in the engine")
        weights = jax.device_put(jax.tree.leaves(model), [leaf.sharding for leaf in self._weights])
        jax.block_until_ready(weights)
        with self._lock:
            self._weights, self._given = weights, model

    def compile_all(self, keys: Iterable[Hashable], progress: bool, cache_dir: Path | None = None) -> None:
        """Tracing holds the interpreter, but XLA compiles or loads one program while the next is traced."""
        keys = [key for key in keys if key not in self._executables]
        stored = cache_dir and CompileCache(cache_dir, self._mesh, self._description())

        def build(key: Hashable, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
            executable = self._compile(lowered)
            if stored:
                stored.save(key, executable)
            return executable

        with progress_bar("Compiling", len(keys), progress) as advance, ThreadPoolExecutor(os.cpu_count()) as pool:
            loads = {key: pool.submit(stored.load, key) for key in keys} if stored else {}
            futures = {}
            for key in keys:
                found = key in loads and loads[key].result() is not None
                futures[key] = loads[key] if found else pool.submit(build, key, self.lower(key))
                futures[key].add_done_callback(lambda _: advance(1))
            for key, future in futures.items():
                self._executables[key] = cast(jax.stages.Compiled, future.result())

    def _description(self) -> str:
        """All that the programs depend on beside the source code."""
        shapes = [(leaf.shape, leaf.dtype.name) for leaf in (*self._weights, *jax.tree.leaves(self.state))]
        table = self._setup.backend.tuning_table
        return repr((self._setup, shapes, self._options, table and Path(table).read_bytes()))

    def lower(self, key: Hashable) -> jax.stages.Lowered:
        program = self._programs[key]

        def function(weights: list[jax.Array], state: State, _spent: Any, *inputs: Any) -> tuple[Any, ...]:
            model = [jax.tree.unflatten(self._structure, weights)] if program.needs_model else []
            state, *outputs = program.function(*model, state, *inputs)
            return state, *self._publish(program, outputs)

        function.__name__ = program_name(key)
        weights, partition_specs = (self._weights, self._partition_specs) if program.needs_model else ([], [])
        in_specs = (partition_specs, self._state_specs, BY_REQUEST, *[program.input_spec] * len(program.inputs))
        sharded = self._on_each_device(function, in_specs, (self._state_specs, *self._output_specs(program)))
        abstract = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(self._mesh, program.input_spec))
        inputs = jax.tree.map(lambda x: abstract(x.shape, x.dtype), (list(program.reused.values()), *program.inputs))
        return jax.jit(sharded, donate_argnums=(1, 2), keep_unused=True).lower(weights, self.state, *inputs)

    def _fence_off_holes(self) -> list[jax.Array]:
        """Leaves gaps in the heap for the small inputs and outputs, which are new in every step.

        The allocator takes the smallest gap that fits, so they no longer land in front of the scratch and move it.
        """
        piece = np.zeros(self._mesh.size * _HOLE_BYTES, np.uint8)
        return jax.block_until_ready([put(piece, NamedSharding(self._mesh, BY_EXPERT)) for _ in range(32)])[1::2]

    def _spent(self, index: int, shape: jax.ShapeDtypeStruct) -> jax.Array:
        """A new large output would move the program's scratch, and XLA would record every kernel's address again."""
        if (index, shape) in self._reused:
            return self._reused[index, shape]
        return put(np.zeros(shape.shape, shape.dtype), NamedSharding(self._mesh, BY_REQUEST))

    def _output_specs(self, program: Program) -> list[PartitionSpec]:
        return [BY_REQUEST] * program.outputs

    def _publish(self, program: Program, outputs: list[jax.Array]) -> list[jax.Array]:
        return outputs

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return lowered.compile(self._options if self._setup.on_gpu else None)

    def _on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _describe(model: Model) -> dict[str, str]:
    """Each array's type and shape, by its path. Packed formats differ in shape."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(model)
    }
