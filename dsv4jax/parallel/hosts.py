"""Small messages between hosts, through the key-value store of `jax.distributed`. Arrays use JAX's collectives.

Waiting on the store can last for any time, which waiting in a collective cannot.
"""

import itertools
from typing import Any

import jax
from jax._src import distributed  # JAX has no public way to its store

_FOREVER_MS = 2**31 - 1  # 24 days; if a host dies meanwhile, JAX ends the others
_rounds = itertools.count()  # every host gathers in the same order


def connect(coordinator: str, count: int, index: int, timeout_s: float) -> None:
    """Call before anything else starts JAX. JAX aborts this process once another has been silent for `timeout_s`."""
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"the coordinator must be host:port, not {coordinator!r}")
    if not 0 <= index < count:
        raise ValueError(f"the host's index must be from 0 to {count - 1}, not {index}")
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",  # under Slurm it would give each process a single GPU
        heartbeat_timeout_seconds=round(timeout_s),
    )


def _store() -> Any:
    return distributed.global_state.client


def send(name: str, message: bytes) -> None:
    """To every other host. A name is used once."""
    for host in set(range(jax.process_count())) - {jax.process_index()}:
        _store().key_value_set_bytes(f"dsv4jax/{host}/{name}", message)


def receive(name: str) -> bytes:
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
    """What each host passed, once all have."""
    turn, own = next(_rounds), jax.process_index()
    send(f"gather-{turn}-{own}", text.encode())
    return [text if host == own else receive(f"gather-{turn}-{host}").decode() for host in range(jax.process_count())]


def beat() -> list[int]:
    """How often each host has called this."""
    own = jax.process_index()
    return [_store().key_value_increment(f"dsv4jax/beats/{h}", int(h == own)) for h in range(jax.process_count())]
