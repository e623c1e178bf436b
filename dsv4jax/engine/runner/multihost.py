"""Programs over a mesh of several hosts. Host 0 decides what runs, and the others repeat its calls."""

import hashlib
import itertools
import json
import math
import secrets
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Int

from dsv4jax.engine.device.step import State
from dsv4jax.engine.runner.compile_cache import program_name
from dsv4jax.engine.runner.executor import Executor, Program
from dsv4jax.model.model import Model
from dsv4jax.parallel import hosts
from dsv4jax.parallel.mesh import BY_REQUEST, EXPERT, put


class MultiHostExecutor(Executor):
    """A call travels as a line of JSON and then its NumPy inputs' bytes. An input that is on the devices already, as
    a constant or as the latest output of its kind of program, travels by name."""

    def __init__(
        self, model: Model, make_state: Callable[[], State], programs: dict[Hashable, Program], graph_collectives: bool
    ):
        super().__init__(model, make_state, programs, graph_collectives)
        self._keys, self._named = {program_name(key): key for key in programs}, dict[str, jax.Array]()
        digest = hashlib.sha256(repr((self._description(), self._keys)).encode()).hexdigest()
        if len(set(digests := hosts.gather(digest))) > 1:
            odd = [host for host, other in enumerate(digests) if other != digests[0]]
            raise ValueError(f"hosts {odd} have another model or other settings than host 0")
        channel = hosts.gather(secrets.token_hex(8))[0]  # keeps two engines' calls apart
        self._messages = (f"call-{channel}-{number}" for number in itertools.count())

    @property
    def follows(self) -> bool:
        return jax.process_index() > 0

    def __call__(self, key: Hashable, *inputs: Any) -> list[jax.Array]:
        if self.follows:
            raise RuntimeError("only host 0 takes requests; the others call `follow`")
        leaves, names = jax.tree.leaves(inputs), {id(array): name for name, array in self._named.items()}
        header = [program_name(key), [names[id(x)] if isinstance(x, jax.Array) else None for x in leaves]]
        values = b"".join(x.tobytes() for x in leaves if not isinstance(x, jax.Array))
        hosts.send(next(self._messages), json.dumps(header).encode() + b"\n" + values)
        return self._launch(key, leaves)

    def follow(self) -> None:
        if not self.follows:
            raise ValueError("host 0 takes the requests, and follows no other")
        while (message := hosts.receive(next(self._messages))) != b"release":
            header, _, values = message.partition(b"\n")
            (program, names), start, leaves = json.loads(header), 0, list[Any]()
            for name, like in zip(names, jax.tree.leaves(self._programs[self._keys[program]].inputs), strict=True):
                if name:
                    leaves.append(self._named[name])
                else:
                    leaves.append(np.frombuffer(values, like.dtype, math.prod(like.shape), start).reshape(like.shape))
                    start += leaves[-1].nbytes
            self._launch(self._keys[program], leaves)

    def release(self) -> None:
        if not self.follows:
            hosts.send(next(self._messages), b"release")

    def constant(self, array: np.ndarray) -> jax.Array:
        return self._named.setdefault(f"constant.{len(self._named)}", super().constant(array))

    def compile_all(self, keys: Iterable[Hashable], progress: bool, cache_dir: Path | None = None) -> None:
        super().compile_all(keys, progress, cache_dir)
        hosts.gather("compiled")  # or the first host to finish would time out in a collective

    def place(self, layer: int, experts: Int[np.ndarray, "devices places"]) -> None:
        raise ValueError("experts cannot move while several hosts serve: load the model with the placement")

    def set_weights(self, model: Model) -> None:
        raise ValueError("weights cannot be swapped while several hosts serve")

    def _launch(self, key: Hashable, leaves: list[Any]) -> list[jax.Array]:
        program = self._programs[key]
        sharding = NamedSharding(self._mesh, program.input_spec)
        placed = [x if isinstance(x, jax.Array) else put(x, sharding) for x in leaves]
        outputs = super().__call__(key, *jax.tree.unflatten(jax.tree.structure(program.inputs), placed))
        kind = key[0] if isinstance(key, tuple) else key
        self._named |= {f"{kind}.{index}": output for index, output in enumerate(outputs)}
        return outputs

    def _output_specs(self, program: Program) -> list[PartitionSpec]:
        return [PartitionSpec() if index in program.read else BY_REQUEST for index in range(program.outputs)]

    def _publish(self, program: Program, outputs: list[jax.Array]) -> list[jax.Array]:
        """Brings what host 0 reads to every device. All of it is integers, so one collective carries it."""
        if not (read := [output for index, output in enumerate(outputs) if index in program.read]):
            return outputs
        words = jax.lax.all_gather(jnp.concatenate([x.astype(jnp.int32).ravel() for x in read]), EXPERT)
        parts = jnp.split(words, np.cumsum([x.size for x in read[:-1]], dtype=int), axis=1)
        whole = {
            index: part.reshape(-1, *x.shape[1:]).astype(x.dtype)
            for index, x, part in zip(program.read, read, parts, strict=True)
        }
        return [whole.get(index, output) for index, output in enumerate(outputs)]
