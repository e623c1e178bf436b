"""The prefill server's side: it keeps each prompt's KV cache in host memory until a decode server pulls it."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import secrets
from concurrent.futures import Future
from typing import Any

import numpy as np
import prometheus_client as prometheus

from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import CachedPrefix
from dsv4jax.server.errors import invalid
from dsv4jax.server.kv_transfer.protocol import (
    ROW_WORDS,
    Claim,
    Finish,
    Grant,
    Sender,
    Submit,
    adapter_of,
    describe_cache,
    name_prompts,
)
from dsv4jax.server.metrics import Metrics
from dsv4jax.server.wire.kv_transfer import KVTransferParams, Role
from dsv4jax.server.wire.reply import PreparedRequest

logger = logging.getLogger(__name__)

_SILENT_PEER_S = 120.0  # frees what a decode server has claimed, if it hangs without closing its connection
_LAST_PULLS_S = 2.0  # at shutdown, for the requests that were answered last

type _Key = tuple[str, str]  # a request's id, and the name of one of its prompts


@dataclasses.dataclass(frozen=True)
class _Offer:
    prefix: CachedPrefix
    cache: dict[str, Any]
    nbytes: int
    expiry: asyncio.TimerHandle


class PrefillSide:
    """Offers prefixes to decode servers, from `listen` on.

    Args:
        engine: An engine whose KV cache can move.
        sender: Sends the rows.
        metrics: Gets this side's metrics.
        expiry_s: How long an offer waits to be pulled.
        max_bytes: The most that the waiting offers may hold. The oldest make room for a new one.
    """

    role: Role = "prefill"

    def __init__(
        self, engine: EngineCore, sender: Sender, metrics: Metrics, *, expiry_s: float, max_bytes: float
    ) -> None:
        self._engine = engine
        self._sender = sender
        self._expiry_s = expiry_s
        self._max_bytes = max_bytes
        self._offers: dict[_Key, _Offer] = {}  # the oldest first
        self._exporting: dict[_Key, asyncio.Task[None]] = {}  # each ends with an offer, if all goes well
        self._waiting_bytes = 0
        self._sending: dict[asyncio.StreamWriter, int] = {}  # the bytes of each claimed offer
        held = prometheus.Gauge(
            "dsv4jax_kv_transfer_held_bytes",
            "Host memory of offers that wait or are being pulled",
            registry=metrics.registry,
        )
        held.set_function(lambda: self._waiting_bytes + sum(self._sending.values()))
        self._ended = prometheus.Counter(
            "dsv4jax_kv_transfer_offers", "Offers by how they ended", ["outcome"], registry=metrics.registry
        )
        for outcome in ("claimed", "expired", "evicted"):
            self._ended.labels(outcome)

    async def listen(self, host: str, port: int) -> None:
        """Opens the side channel, on a port that the system picks if `port` is 0."""
        self._listener = await asyncio.start_server(self._serve, host, port)
        self.host = host
        self.port = self._listener.sockets[0].getsockname()[1]

    async def submit(self, request: PreparedRequest, params: KVTransferParams, submit: Submit) -> Finish:
        """Submits a request, and has the engine export the KV cache of each of its prompts."""
        if request.stream:
            raise invalid("stream", "must be false with 'kv_transfer_params.do_remote_decode'")
        exports: dict[str, Future[CachedPrefix]] = {}
        options: list[dict[str, Any]] = []
        for name in await asyncio.to_thread(name_prompts, request):
            options.append({} if name is None or name in exports else {"export": exports.setdefault(name, Future())})
        adapter = adapter_of(request)
        cache = describe_cache(self._engine, adapter)
        await submit(options)
        return functools.partial(self._offer, exports=exports, adapter=adapter, cache=cache)

    async def close(self) -> None:
        """Gives decode servers a moment to pull what is left, and stops listening."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_PULLS_S):
                while self._exporting or self._offers or self._sending:
                    await asyncio.sleep(0.01)
        self._listener.close()

    async def _offer(
        self,
        reply: dict[str, Any],
        *,
        exports: dict[str, Future[CachedPrefix]],
        adapter: str | None,
        cache: dict[str, Any],
    ) -> dict[str, Any]:
        """Adds to a request's reply where to find its prefixes. They reach the host while the router passes that on."""
        request_id = secrets.token_hex(16)
        for name, export in exports.items():
            if not export.cancel():  # That succeeds only if the sequence was aborted before the end of its prompt.
                offering = self._await_export((request_id, name), export, adapter=adapter, cache=cache)
                self._exporting[request_id, name] = asyncio.create_task(offering)
        params = KVTransferParams(
            do_remote_prefill=True,
            remote_host=self.host,
            remote_port=self.port,
            remote_request_id=request_id,
            remote_cache=describe_cache(self._engine, adapter),
        )
        # The decode server scores the prompt itself. Given these too, the router would repeat the first logprobs.
        for part in (reply, *reply.get("choices", ())):
            part.pop("prompt_logprobs", None)
        return reply | {"kv_transfer_params": params.model_dump()}

    async def _await_export(
        self, key: _Key, export: Future[CachedPrefix], *, adapter: str | None, cache: dict[str, Any]
    ) -> None:
        try:
            prefix = await asyncio.wrap_future(export)
        except RuntimeError:
            logger.exception("Reading a prompt's KV cache failed, so the decode server will prefill it")
        else:
            if prefix.tokens and cache == describe_cache(self._engine, adapter):  # the weights may have changed
                self._add(key, prefix, cache)
        finally:
            del self._exporting[key]

    def _add(self, key: _Key, prefix: CachedPrefix, cache: dict[str, Any]) -> None:
        nbytes = sum(row.nbytes for row in _rows(prefix))
        if nbytes > self._max_bytes:
            logger.warning("The KV cache of %d tokens is larger than --kv_buffer_gb, so it is dropped", prefix.tokens)
            self._ended.labels("evicted").inc()
            return
        while self._waiting_bytes + nbytes > self._max_bytes:
            self._remove(next(iter(self._offers)), "evicted")
        expiry = asyncio.get_running_loop().call_later(self._expiry_s, self._remove, key, "expired")
        self._offers[key] = _Offer(prefix, cache, nbytes, expiry)
        self._waiting_bytes += nbytes

    def _remove(self, key: _Key, outcome: str) -> _Offer:
        offer = self._offers.pop(key)
        offer.expiry.cancel()
        self._waiting_bytes -= offer.nbytes
        self._ended.labels(outcome).inc()
        return offer

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers one claim. Its sender counts and logs whatever goes wrong."""
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(_SILENT_PEER_S):
                claim = Claim.model_validate_json(await reader.readline())
                key = claim.request_id, claim.prompt
                if key in self._exporting:
                    await asyncio.shield(self._exporting[key])
            if key in self._offers and self._offers[key].cache == claim.cache:
                await self._send(self._remove(key, "claimed"), reader, writer)
            else:
                Grant().send(writer)

    async def _send(self, offer: _Offer, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        keys = {pool: list(getattr(offer.prefix, pool)) for pool in ROW_WORDS}
        with contextlib.ExitStack() as stack:
            self._sending[writer] = offer.nbytes
            stack.callback(self._sending.pop, writer)
            ticket = await asyncio.to_thread(self._sender.offer, _rows(offer.prefix))
            stack.callback(self._sender.withdraw, ticket)
            Grant(ticket=ticket, port=self._sender.port, tokens=offer.prefix.tokens, keys=keys).send(writer)
            async with asyncio.timeout(_SILENT_PEER_S):
                await reader.read(1)  # returns when the decode server is done, has given up or has died


def _rows(prefix: CachedPrefix) -> list[np.ndarray]:
    return [row for pool in ROW_WORDS for row in getattr(prefix, pool).values()]
