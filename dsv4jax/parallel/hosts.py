"""Connects the hosts of one mesh, passes small messages between them, and notices when one is lost.

Messages go through the key-value store of `jax.distributed`, while arrays use JAX's collectives. A host can wait on
the store for any time, which it cannot do in a collective.
"""

import atexit
import dataclasses
import itertools
import json
import threading
import time
from typing import Any, Literal

import jax
from jax._src import distributed  # JAX has no public way to its store

type Phase = Literal["starting", "ready", "stopped", "failed"]

_FOREVER_MS = 2**31 - 1  # 24 days; if a host dies meanwhile, JAX ends the others
_BEATS = "dsv4jax/beats"
_BEAT_EVERY_S = 1.0
# Tracing, loading and garbage collection hold the GIL for long stretches, in which no Python thread can beat. A host
# that really dies while it starts is still noticed soon, by JAX's own heartbeat, which needs no GIL.
_STARTING_TIMEOUT_S = 600

_gather_rounds = itertools.count()  # every host gathers in the same order
_heartbeat: "Heartbeat | None" = None


@dataclasses.dataclass(frozen=True)
class _Beat:
    number: int = 0
    phase: Phase = "starting"
    failure: str = ""


class Heartbeat:
    """Publishes this host's phase, and watches the other hosts do the same.

    Silence is counted in this host's own beats and not on the clock, so a pause here is never blamed on another host.

    Args:
        store: The client of `jax.distributed`.
        count: How many hosts there are.
        index: Which of them this is.
        timeout_s: A host that was ready, and is then silent this long, is lost.
    """

    def __init__(self, store: Any, *, count: int, index: int, timeout_s: float) -> None:
        self.lost: str | None = None  # why the hosts cannot go on together
        self._store = store
        self._index = index
        self._timeout_s = timeout_s
        self._lock = threading.Lock()  # keeps this host's beats in order
        self._own = _Beat()
        self._latest = {host: _Beat() for host in range(count) if host != index}
        self._silent_s = dict.fromkeys(self._latest, 0.0)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dsv4jax-heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ends the thread, and tells the others that the silence from now on is no loss."""
        self._stopping.set()
        self._thread.join()
        self.publish(phase="stopped")

    def publish(self, **changes: Any) -> None:
        """Sends one beat, with any changes to its `phase` or `failure`."""
        with self._lock:
            self._own = dataclasses.replace(self._own, number=self._own.number + 1, **changes)
            text = json.dumps(dataclasses.asdict(self._own))
            try:
                self._store.key_value_set(f"{_BEATS}/{self._index}", text, allow_overwrite=True)
            except RuntimeError as error:
                self._lose(f"host 0 does not answer: {error}")

    def beat(self) -> None:
        """Sends one beat, reads those of the others, and sets `lost` if one has failed or fallen silent."""
        self.publish()
        try:
            entries = self._store.key_value_dir_get(_BEATS)
        except RuntimeError as error:
            self._lose(f"host 0 does not answer: {error}")
            return
        beats = {int(key.rpartition("/")[2]): _Beat(**json.loads(text)) for key, text in entries}
        for host in self._latest:
            self._judge(host, beats.get(host, _Beat()))

    def _judge(self, host: int, beat: _Beat) -> None:
        self._silent_s[host] = self._silent_s[host] + _BEAT_EVERY_S if beat == self._latest[host] else 0.0
        self._latest[host] = beat
        timeout_s = self._timeout_s if beat.phase == "ready" else max(self._timeout_s, _STARTING_TIMEOUT_S)
        if beat.phase == "failed":
            self._lose(f"host {host} failed: {beat.failure}")
        elif beat.phase != "stopped" and self._silent_s[host] >= timeout_s:
            self._lose(f"host {host} has been silent for {self._silent_s[host]:g} s")

    def _lose(self, reason: str) -> None:
        self.lost = self.lost or reason

    def _run(self) -> None:
        self.beat()
        while not self._stopping.wait(_BEAT_EVERY_S):
            self.beat()


def connect(coordinator: str, count: int, index: int, timeout_s: float) -> None:
    """Joins the other hosts, and beats from then on. Call it before anything else starts JAX.

    Args:
        coordinator: Host 0's address and a free port, as host:port.
        count: How many hosts there are.
        index: Which of them this is.
        timeout_s: After this much silence from a host that was ready, `lost` names it.
    """
    global _heartbeat
    address, _, port = coordinator.rpartition(":")
    if not address or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"the coordinator must be host:port, not {coordinator!r}")
    if not 0 <= index < count:
        raise ValueError(f"the host's index must be from 0 to {count - 1}, not {index}")
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM
    # From JAX 0.12, collectives between CPU hosts hang unless the programs have the same text, with its source
    # locations. Host 0 and its followers trace from different callers.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.distributed.initialize(
        coordinator,
        num_processes=count,
        process_id=index,
        cluster_detection_method="deactivate",  # under Slurm it would give each process a single GPU
        # JAX aborts the process without a word to its clients, so it waits longer than our own watch.
        heartbeat_timeout_seconds=round(2 * timeout_s + 5),
    )
    _heartbeat = Heartbeat(_store(), count=count, index=index, timeout_s=timeout_s)
    _heartbeat.start()
    atexit.register(disconnect)


def disconnect() -> None:
    """Stops beating, and waits until every host has called this. It does nothing on a single host."""
    global _heartbeat
    if _heartbeat is not None:
        _heartbeat.stop()
        _heartbeat = None
        jax.distributed.shutdown()


def announce_ready() -> None:
    """Tells the others that start-up is over, so that this host's silence counts from now on."""
    if _heartbeat is not None:
        _heartbeat.publish(phase="ready")


def announce_failure(reason: str) -> None:
    """Tells the others why this host is about to exit, and waits a moment so that they can read it."""
    if _heartbeat is not None:
        _heartbeat.publish(phase="failed", failure=reason)
        time.sleep(3 * _BEAT_EVERY_S)


def lost() -> str | None:
    """Returns why the hosts cannot go on together, or None while they can."""
    return None if _heartbeat is None else _heartbeat.lost


def send(name: str, message: bytes) -> None:
    """Sends `message` to every other host, under a name that is used only once."""
    for host in range(jax.process_count()):
        if host != jax.process_index():
            _store().key_value_set_bytes(f"dsv4jax/{host}/{name}", message)


def receive(name: str) -> bytes:
    """Waits for the message that another host sends under `name`."""
    key = f"dsv4jax/{jax.process_index()}/{name}"
    while True:
        try:
            message = _store().blocking_key_value_get_bytes(key, _FOREVER_MS)
            break
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
    _store().key_value_delete(key)
    return message


def gather(text: str) -> list[str]:
    """Returns the text that each host passed, once all have called this."""
    prefix = contribute(text)
    own = jax.process_index()
    return [text if host == own else receive(f"{prefix}-{host}").decode() for host in range(jax.process_count())]


def contribute(text: str) -> str:
    """Takes this host's part in a `gather` without waiting for the others, and returns the name of that round."""
    prefix = f"gather-{next(_gather_rounds)}"
    send(f"{prefix}-{jax.process_index()}", text.encode())
    return prefix


def _store() -> Any:
    return distributed.global_state.client
