"""Moves rows of words between the host memories of two processes, with `jax.experimental.transfer`.

Both ends use JAX's CPU device. The KV cache fills the GPUs, so nothing that waits for a peer may be kept there.
"""

import asyncio
import functools
import secrets
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import transfer
from jaxtyping import UInt32

type Row = UInt32[np.ndarray, "words"]

_STREAMS = 8  # TCP connections to each peer, each with a thread at both ends
# A server sets aside three times the product of these two, for staging.
_CHUNK_BYTES = 2**20
_CHUNKS_IN_FLIGHT = 16
_MAX_CONNECTIONS = 256  # a peer that restarts has a new port, so connections to dead ones would pile up
_POLL_S = 0.0005


class Sender:
    """Lets other processes pull rows.

    Args:
        host: The IP address to listen on. Peers connect to it, so it cannot be a wildcard.
    """

    def __init__(self, host: str) -> None:
        self._server = _start_server(host)
        self.port = int(self._server.address().rpartition(":")[2])

    def offer(self, rows: Sequence[Row]) -> int:
        """Keeps the rows until they are pulled or withdrawn, and returns the secret that a pull must name."""
        ticket = secrets.randbits(63)
        self._server.await_pull(ticket, jax.device_put(list(rows), _cpu()))
        return ticket

    def withdraw(self, ticket: int) -> None:
        """Frees whatever has not been pulled of an offer."""
        self._server.await_pull(ticket, [])  # the library has no call for this, but a new offer replaces the old


class Receiver:
    """Pulls rows from `Sender`s, on one event loop. It keeps its connections open."""

    def __init__(self) -> None:
        self._sharding = jax.sharding.make_single_device_sharding(_cpu())
        self._server = functools.cache(_start_server)
        self._connection = functools.lru_cache(_MAX_CONNECTIONS)(self._connect)

    async def pull(self, peer: tuple[str, int], ticket: int, *, words: Sequence[int], local_host: str) -> list[Row]:
        """Returns the rows of an offer. It has no time limit of its own, and may be cancelled.

        Args:
            peer: The sender's IP address and port.
            ticket: What its `offer` returned.
            words: The length of each row.
            local_host: This machine's address on the way to the peer.

        Raises:
            ConnectionError: The transfer broke off.
        """
        shapes = {length: jax.ShapeDtypeStruct((length,), np.uint32, sharding=self._sharding) for length in set(words)}
        try:
            connection = self._connection(local_host, *peer)  # held here, in case another pull clears the cache
            arrays = connection.pull(ticket, [shapes[length] for length in words])
            return [await _arrival(array) for array in arrays]
        except jax.errors.JaxRuntimeError as error:
            self._connection.cache_clear()  # a broken connection stays broken
            raise ConnectionError(str(error)) from None

    def _connect(self, local_host: str, host: str, port: int) -> transfer.TransferConnection:
        return self._server(local_host).connect(_address(host, port))


async def _arrival(array: jax.Array) -> Row:
    # A thread that waited for a silent peer could never be stopped.
    while not array.is_ready():  # type: ignore[attr-defined]
        await asyncio.sleep(_POLL_S)
    return np.asarray(array)


def _cpu() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _start_server(host: str) -> transfer.TransferServer:
    address = _address(host, 0)
    return transfer.start_transfer_server(
        _cpu().client,
        address,
        transport_addresses=[address] * _STREAMS,
        max_num_parallel_copies=_CHUNKS_IN_FLIGHT,
        transfer_size=_CHUNK_BYTES,
    )
