"""Tests the collectives that a step uses, in the way that a step uses them.

Each program loops over a few layers, with kernels between its collectives and a GEMM beside them, and is compiled with
the engine's XLA options. It runs several times, because a CUDA graph's first run bypasses the graph. Every layer of
every run sends new values, so a replay that delivers those of an earlier one is caught.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int32, UInt16

from dsv4jax.check.forms import FormTimes, form_layer, recommend
from dsv4jax.check.outcome import Outcome
from dsv4jax.check.programs import RUNS, by_device, compile_program, name_devices, scrambled
from dsv4jax.config import FLASH
from dsv4jax.engine.runner.lowering import starts_early
from dsv4jax.parallel import hosts, peer_access
from dsv4jax.parallel.dispatch import DISPATCHERS
from dsv4jax.parallel.mesh import BY_EXPERT, EXPERT, TENSOR, put
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend, resolve

_LAYERS = 2
_DECODE_TOKENS = 16
_PREFILL_TOKENS = {"gpu": 4096, "cpu": 64}
_TIMED_DECODE_COLLECTIVES = 16
_TIMED_PREFILL_COLLECTIVES = 4
_GEMM_WIDTH = 256
_EXPERT_SLOTS = 32
_ADVICE = "the collectives ran inside CUDA graphs, so try --nograph_collectives, and if that passes serve with it too"

# Runs one layer's collectives on the values that a seed stands for, and counts the wrong ones that arrive.
type _Layer = Callable[[Int32[Array, ""]], Int32[Array, ""]]


@dataclasses.dataclass(frozen=True)
class ExchangeCheck:
    """The check of a mesh's collectives. Every host runs it, and reports on its own devices.

    Attributes:
        mesh: The devices of all hosts.
        graph_collectives: Whether the collectives are captured in the CUDA graphs.
        timeout_s: How long one run of a compiled program may take.
        on_fatal: Gets the outcome if a run takes longer, or raises. It should end the process, since nothing can
            interrupt or mend a collective. It may be called on another thread.
    """

    mesh: Mesh
    graph_collectives: bool
    timeout_s: float
    on_fatal: Callable[[Outcome], None]

    def outcomes(self) -> Iterator[Outcome]:
        """Yields outcomes for the all-to-all at a decode and a prefill size, and for the tensor axis's collectives."""
        topology = self._topology
        if self.mesh.size == 1:
            yield Outcome("Exchange", None, "the mesh has one device")
        if topology.dp_size > 1:
            yield self._check_all_to_all(_DECODE_TOKENS, _TIMED_DECODE_COLLECTIVES)
            yield self._check_all_to_all(self._prefill_tokens, _TIMED_PREFILL_COLLECTIVES)
        if topology.tp_size > 1:
            yield self._check("All-reduce and all-gather", functools.partial(_tensor_axis_layer, topology))[0]

    def compare_forms(self, forms: Sequence[str], backend: Backend) -> Iterator[Outcome]:
        """Yields outcomes with the times of these forms of the exchange, and if there are several, which to use."""
        if self._topology.dp_size == 1:
            yield Outcome("Forms", None, "the mesh has one DP rank, so no token leaves it")
            return
        sizes = {_DECODE_TOKENS: _TIMED_DECODE_COLLECTIVES, self._prefill_tokens: _TIMED_PREFILL_COLLECTIVES}
        times = {}
        for form in forms:
            if form == "pulled" and (reason := peer_access.obstacle(self.mesh, backend, FLASH.hidden_size)):
                yield Outcome(f"Form {form}", None, reason)
                continue
            seconds = []
            for tokens, layers in sizes.items():
                layer = functools.partial(form_layer, DISPATCHERS[form], self._topology, tokens)
                outcome, layer_s = self._check(f"Form {form}, {tokens} tokens", layer, layers, tokens=tokens)
                if outcome.passed:
                    seconds.append(layer_s)
                    outcome = outcome._replace(detail=f"{outcome.detail}; {layer_s * 1e6:,.0f} us a layer")
                yield outcome
            if len(seconds) == len(sizes):
                times[form] = FormTimes(*seconds)
        if len(forms) > 1:
            yield recommend(times)

    @property
    def _prefill_tokens(self) -> int:
        return _PREFILL_TOKENS[self.mesh.devices.flat[0].platform]

    @property
    def _topology(self) -> Topology:
        return Topology(devices=self.mesh.size, expert_slots=_EXPERT_SLOTS, tp_size=self.mesh.shape[TENSOR])

    def _check_all_to_all(self, tokens: int, timed_collectives: int) -> Outcome:
        name = f"All-to-all of {tokens} tokens"
        outcome, _ = self._check(name, functools.partial(_all_to_all_layer, self._topology, tokens), tokens=tokens)
        seconds = self._time_all_to_all(name, tokens, timed_collectives)
        sent_bytes = (self._topology.dp_size - 1) * tokens * FLASH.hidden_size * 2
        speed = f"{seconds * 1e6:,.0f} us, {sent_bytes / seconds / 1e9:.1f} GB/s out of each device"
        return outcome._replace(detail=f"{outcome.detail}; {speed}") if outcome.passed else outcome

    def _check(
        self, name: str, layer: _Layer, layers: int = _LAYERS, *, tokens: int = _DECODE_TOKENS
    ) -> tuple[Outcome, float]:
        """Returns the outcome, and the seconds of a layer in the quickest run.

        It makes every run even after a wrong one, because a host that found nothing wrong would wait for this one.
        """
        runs = [put(np.array(run, np.int32), NamedSharding(self.mesh, PartitionSpec())) for run in range(RUNS)]
        step = functools.partial(_step, layer, layers)
        one_graph = starts_early(resolve("auto", self.mesh.local_devices[0]), tokens)
        program = self._compile(f"the check ({name})", step, runs[0], spec=PartitionSpec(), one_graph=one_graph)
        failures = []
        seconds = []
        for number, run in enumerate(runs, 1):
            with self._guarded(name):
                start_s = time.perf_counter()
                counts, _ = jax.block_until_ready(program(run))
                seconds.append(time.perf_counter() - start_s)
            wrong = {device: int(count.sum()) for device, count in by_device(counts).items() if count.any()}
            if wrong:
                failures.append(f"{sum(wrong.values()):,} wrong values on {name_devices(list(wrong))} in run {number}")
        outcome = Outcome(name, True, f"no wrong value in {RUNS} runs")
        if failures:
            outcome = self._failure(name, f"{len(failures)} of {RUNS} runs failed, first with {failures[0]}")
        return outcome, min(seconds) / layers

    def _time_all_to_all(self, name: str, tokens: int, count: int) -> float:
        """Returns the seconds that one all-to-all takes, from `count` in a row."""
        topology = self._topology

        def repeat(buffers: Array) -> Array:
            return lax.fori_loop(0, count, lambda _, buffers: topology.all_to_all(buffers), buffers)

        shape = (self.mesh.size * topology.dp_size, tokens, FLASH.hidden_size)
        buffers = put(np.broadcast_to(np.uint16(0), shape), NamedSharding(self.mesh, BY_EXPERT))
        program = self._compile(f"the timing ({name})", repeat, buffers, spec=BY_EXPERT)
        for _ in range(2):  # the first run sets up the connections
            with self._guarded(name):
                start_s = time.perf_counter()
                jax.block_until_ready(program(buffers))
                seconds = time.perf_counter() - start_s
        return seconds / count

    def _compile(
        self,
        title: str,
        function: Callable[[Array], Any],
        argument: Array,
        *,
        spec: PartitionSpec,
        one_graph: bool = False,
    ) -> jax.stages.Compiled:
        """Compiles what each device runs, and waits until every host has, so that a slow compilation is no hang."""
        sharded = jax.shard_map(function, mesh=self.mesh, in_specs=spec, out_specs=BY_EXPERT, check_vma=False)
        program = compile_program(
            title, sharded, [argument], mesh=self.mesh, graph_collectives=self.graph_collectives, one_graph=one_graph
        )
        if self.mesh.is_multi_process:
            hosts.gather(title)
        return program

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Tells `on_fatal` if the body takes too long, or if the devices raise an error."""
        hang = self._failure(name, f"a run has not ended after {self.timeout_s:g} s, the --step_timeout_s")
        watchdog = threading.Timer(self.timeout_s, self.on_fatal, [hang])
        watchdog.start()
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            self.on_fatal(self._failure(name, f"a run raised {error}"))
            raise
        finally:
            watchdog.cancel()

    def _failure(self, name: str, problem: str) -> Outcome:
        return Outcome(name, False, f"{problem}; {_ADVICE}" if self.graph_collectives else problem)


def _step(layer: _Layer, layers: int, run: Int32[Array, ""]) -> tuple[Int32[Array, "1"], Array]:
    """Runs the layers on one device, and returns its count of wrong values.

    It also returns the GEMMs' result, or XLA would drop them. They share no buffer with the collectives, so in a CUDA
    graph they are a parallel branch, as the shared expert is in a real step.
    """

    def body(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        wrong, hidden = carry
        return wrong + layer(run * layers + index), jnp.tanh(hidden @ hidden)

    hidden = jnp.full((_GEMM_WIDTH, _GEMM_WIDTH), run, jnp.bfloat16)
    wrong, hidden = lax.fori_loop(0, layers, body, (jnp.int32(0), hidden))
    return wrong[None], hidden


def _all_to_all_layer(topology: Topology, tokens: int, seed: Int32[Array, ""]) -> Int32[Array, ""]:
    """Sends a buffer to every DP rank, which sends its complement back, as dispatch and combine do."""
    dp_rank = lax.axis_index(EXPERT)
    peers = jnp.arange(topology.dp_size)

    def buffer(sender: Array, receiver: Array) -> UInt16[Array, "tokens hidden"]:
        pair = (seed * topology.dp_size + sender) * topology.dp_size + receiver
        return scrambled(pair * topology.tp_size + topology.tp_rank(), (tokens, FLASH.hidden_size))

    sent = jax.vmap(lambda peer: buffer(dp_rank, peer))(peers)
    expected = jax.vmap(lambda peer: buffer(peer, dp_rank))(peers)
    arrived = topology.all_to_all(sent)
    returned = topology.all_to_all(~arrived)
    return (arrived != expected).sum() + (returned != ~sent).sum()


def _tensor_axis_layer(topology: Topology, seed: Int32[Array, ""]) -> Int32[Array, ""]:
    """Adds up the TP ranks' rows, and gathers a result from each. The values are integers, so the sums are exact."""
    first_seed = (seed * topology.dp_size + lax.axis_index(EXPERT)) * topology.tp_size

    def rows(tp_rank: Array | int) -> Array:
        return scrambled(first_seed + tp_rank, (_DECODE_TOKENS, FLASH.hidden_size)).astype(jnp.float32)

    own = rows(topology.tp_rank())
    everyones = jax.vmap(rows)(jnp.arange(topology.tp_size))
    expected_total = everyones.sum(axis=0)
    total = topology.all_reduce(own)
    # The second collective reads the first one's result. Two that raced could meet in another order on each device.
    gathered = topology.all_gather(total + own)
    expected_gathered = jnp.concatenate(list(expected_total + everyones), axis=-1)
    return (total != expected_total).sum() + (gathered != expected_gathered).sum()
