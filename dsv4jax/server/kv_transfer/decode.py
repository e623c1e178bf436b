"""The decode server's side: it pulls a prompt's KV cache from a prefill server, or else prefills the prompt itself."""

import asyncio
import contextlib
import logging
import reprlib
import time
import weakref
from collections.abc import Coroutine
from typing import Any

import prometheus_client as prometheus

from dsv4jax.config.units import WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.contract import pages_for
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import CachedPrefix
from dsv4jax.server.errors import invalid
from dsv4jax.server.kv_transfer.peers import Peers
from dsv4jax.server.kv_transfer.protocol import (
    MAX_MESSAGE_BYTES,
    ROW_WORDS,
    Claim,
    Grant,
    Receiver,
    Submit,
    adapter_of,
    describe_cache,
    name_prompts,
)
from dsv4jax.server.metrics import SECONDS, Metrics
from dsv4jax.server.wire.kv_transfer import KVTransferParams, Role
from dsv4jax.server.wire.reply import PreparedRequest

logger = logging.getLogger(__name__)

_POLL_ROOM_S = 0.01
_USUAL_WINDOW_BLOCKS = 3  # one before the tail and two in it; a prefix counts as held before its size is known

# The keys of `describe_cache`, as refusals call them. A cause comes before its effects: a dtype changes the weights.
_DIFFERENCES = {
    "protocol": "another version of dsv4jax",
    "version": "another version of the cache format",
    "config": "another model",
    "dtype": "another dtype",
    "quantize_cache": "another cache format",
    "weights": "another model, or another adapter",
    "drafting": "another cache format, since only one of the two has a drafter",
}


class DecodeSide:
    """Pulls prefixes from prefill servers.

    Args:
        engine: An engine whose KV cache can move.
        receiver: Receives the rows.
        metrics: Gets this side's metrics.
        peers: Whom it may connect to.
        timeout_s: How long a request waits for its KV cache.
        max_bytes: While the prefixes that are not yet on a device hold this much, no further pull begins.
    """

    role: Role = "decode"

    def __init__(
        self,
        engine: EngineCore,
        receiver: Receiver,
        metrics: Metrics,
        *,
        peers: Peers,
        timeout_s: float,
        max_bytes: float,
    ) -> None:
        self._engine = engine
        self._receiver = receiver
        self._peers = peers
        self._timeout_s = timeout_s
        # One for each set of weights that this server has served.
        self._known_caches = [describe_cache(engine, adapter) for adapter in (None, *engine.adapters)]
        self._max_bytes = max_bytes
        self._held: dict[object, int] = {}  # the bytes of each prefix; the engine's thread removes entries too
        registry = metrics.registry
        held = prometheus.Gauge(
            "dsv4jax_kv_transfer_held_bytes", "Host memory of pulled KV caches that wait for a slot", registry=registry
        )
        held.set_function(self._held_bytes)
        self._tokens = prometheus.Counter("dsv4jax_kv_transfer_tokens", "Prompt tokens pulled", registry=registry)
        self._seconds = prometheus.Histogram(
            "dsv4jax_kv_transfer_seconds", "Time to pull a prompt's KV cache", buckets=SECONDS, registry=registry
        )
        self._fallbacks = prometheus.Counter(
            "dsv4jax_kv_transfer_fallbacks",
            "Prompts prefilled here for want of a transfer",
            ["reason"],
            registry=registry,
        )
        for reason in ("expired", "timeout", "failed", "stale"):
            self._fallbacks.labels(reason)

    async def submit(self, request: PreparedRequest, params: KVTransferParams, submit: Submit) -> None:
        """Pulls what it can of a request's prompts, and submits the request."""
        adapter = adapter_of(request)
        cache = describe_cache(self._engine, adapter)
        if cache not in self._known_caches:
            self._known_caches.append(cache)
        if params.remote_cache not in self._known_caches:
            raise invalid("kv_transfer_params", _explain_difference(params.remote_cache, cache))
        if not await self._peers.allow(params.remote_host, params.remote_port):
            peer = f"port {params.remote_port} of {params.remote_host}"
            raise invalid(
                "kv_transfer_params.remote_host", f"names {peer}, which is not among this server's --kv_peers"
            )

        names = await asyncio.to_thread(name_prompts, request)
        deadline = asyncio.get_running_loop().time() + self._timeout_s
        prefixes: dict[str | None, CachedPrefix | None] = {}
        for name, (prompt, _) in zip(names, request.sequences, strict=True):
            if name is not None and name not in prefixes:
                prefixes[name] = await self._try_to_pull(
                    params, name, tokens=len(prompt), deadline=deadline, adapter=adapter
                )
        try:
            await submit([{"prefix": prefixes.get(name)} for name in names])
        finally:
            if cache != describe_cache(self._engine, adapter):  # the weights have changed meanwhile
                self._engine.drop_prefix_cache()

    async def close(self) -> None:
        """Does nothing, since a pull ends with its request."""

    def _held_bytes(self) -> int:
        return sum(self._held.copy().values())

    async def _try_to_pull(
        self, params: KVTransferParams, name: str, *, tokens: int, deadline: float, adapter: str | None
    ) -> CachedPrefix | None:
        def fall_back(reason: str, detail: str) -> None:
            self._fallbacks.labels(reason).inc()
            logger.warning("Prefilling here, since the KV cache from %s %s", params.remote_host, detail)

        started_s = time.monotonic()
        try:
            async with asyncio.timeout_at(deadline):
                prefix = await self._pull_when_there_is_room(params, name, tokens)
        except TimeoutError:
            fall_back("timeout", f"took more than {self._timeout_s:g} s")
            return None
        except (OSError, ValueError) as error:
            fall_back("failed", f"did not arrive: {error!r}")
            return None
        if prefix is None:
            fall_back("expired", "has expired, was pulled before, or is for another prompt")
            return None
        if params.remote_cache != describe_cache(self._engine, adapter):
            fall_back("stale", "was computed with the weights before an update")
            return None
        self._tokens.inc(prefix.tokens)
        self._seconds.observe(time.monotonic() - started_s)
        return prefix

    async def _pull_when_there_is_room(self, params: KVTransferParams, name: str, tokens: int) -> CachedPrefix | None:
        while self._held_bytes() >= self._max_bytes:
            await asyncio.sleep(_POLL_ROOM_S)
        entry = object()
        cache = params.remote_cache
        rows = {"pages": pages_for(tokens), "window_blocks": _USUAL_WINDOW_BLOCKS, "slots": 1}
        self._held[entry] = 4 * sum(rows[pool] * cache[words] for pool, words in ROW_WORDS.items())
        prefix = None
        try:
            prefix = await self._pull(params, name, tokens)
            return prefix
        finally:
            if prefix is None:
                del self._held[entry]
            else:  # The engine lets go of a prefix once it is on a device, or its request has ended.
                weakref.finalize(prefix, self._held.pop, entry)

    async def _pull(self, params: KVTransferParams, name: str, tokens: int) -> CachedPrefix | None:
        """Returns the prompt's prefix, or None if the prefill server does not have it."""
        cache = params.remote_cache
        reader, writer = await asyncio.open_connection(params.remote_host, params.remote_port, limit=MAX_MESSAGE_BYTES)
        with contextlib.closing(writer):
            Claim(request_id=params.remote_request_id, prompt=name, cache=cache).send(writer)
            grant = Grant.model_validate_json(await reader.readline())
            if grant.ticket is None:
                return None
            offered = {pool: grant.keys.get(pool, []) for pool in ROW_WORDS}
            most = {"pages": pages_for(tokens), "window_blocks": cdiv(tokens, WINDOW_BLOCK_TOKENS), "slots": 1}
            if grant.tokens >= tokens or any(len(keys) > most[pool] for pool, keys in offered.items()):
                raise ValueError("the offer is longer than the prompt")
            words = [cache[ROW_WORDS[pool]] for pool, keys in offered.items() for _ in keys]
            local_host = writer.get_extra_info("sockname")[0]
            pulled = self._receiver.pull(
                (params.remote_host, grant.port), grant.ticket, words=words, local_host=local_host
            )
            rows = iter(await _unless_closed(pulled, reader))
        pools: dict[str, Any] = {pool: {key: next(rows) for key in keys} for pool, keys in offered.items()}
        return CachedPrefix(grant.tokens, **pools)


async def _unless_closed[T](work: Coroutine[Any, Any, T], reader: asyncio.StreamReader) -> T:
    """Returns the result of `work`, or raises `ConnectionError` as soon as the peer closes the side channel."""
    working = asyncio.create_task(work)
    closed = asyncio.create_task(reader.read(1))
    try:
        await asyncio.wait([working, closed], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ConnectionError("the prefill server went away") from closed.exception()
        return working.result()
    finally:
        working.cancel()
        closed.cancel()


def _explain_difference(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    key = next(key for key in [*_DIFFERENCES, *ours, *theirs] if theirs.get(key, ...) != ours.get(key, ...))
    values = f"{reprlib.repr(key)} is {reprlib.repr(theirs.get(key))} there, and {ours.get(key)!r} here"
    return f"comes from a prefill server with {_DIFFERENCES.get(key, 'another cache format')}: {values}"
