"""The HTTP front: its routes, health and shutdown, and what every request passes through."""

import asyncio
import functools
import logging
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from dsv4jax.server import admin, large_json, openapi, sse
from dsv4jax.server.access import ApiKeys, Cors
from dsv4jax.server.errors import ApiError
from dsv4jax.server.metrics import Metrics
from dsv4jax.server.request_log import RequestLog, RequestTrace, request_id
from dsv4jax.server.service import LOOP_TURN_S, PATHS, Service
from dsv4jax.server.wire.limits import MAX_BODY_BYTES
from dsv4jax.version import __version__

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499
_LAST_WORDS_S = 2.0  # for the errors of aborted streams to reach their clients
_FREE_AFTER_S = 1.0
_FREED_PER_TURN = 1024
_WRITE_CHARS = 2**20  # of a stream at once, since the transport copies what it is given
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_ID = web.RequestKey("id", str)
_TRACE = web.RequestKey("trace", RequestTrace)


class Server:
    """Listens from `start` on, and answers 503 until `service` is set.

    Args:
        metrics: What /metrics serves.
        api_key: A key, or several. Every path but /health then needs one of them.
        admin_keys: The keys of the trainer's routes, which take no other and do not exist without one.
        max_body_bytes: The size of the largest request body.
        public_metrics: Whether /metrics needs no key either.
        allowed_origins: The origins whose pages may call the server from a browser.
        request_log: How requests are logged. The default is a line of text each.
    """

    def __init__(
        self,
        metrics: Metrics,
        *,
        api_key: str | Sequence[str] | None = None,
        admin_keys: Sequence[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
        public_metrics: bool = False,
        allowed_origins: Sequence[str] = (),
        request_log: RequestLog | None = None,
    ) -> None:
        self.service: Service | None = None
        self.admin: admin.Admin | None = None  # set with `service`
        self.follows = False  # another host takes the requests, so this one answers only about itself
        self._metrics = metrics
        self._needs_key = bool(api_key)
        self._keys = ApiKeys([api_key] if api_key and isinstance(api_key, str) else api_key or ())
        self._admin_keys = ApiKeys(admin_keys)
        self._admin_paths = admin.METHODS if admin_keys else {}
        self._open_paths = frozenset(["/health", "/metrics"] if public_metrics else ["/health"])
        self._cors = Cors(allowed_origins)
        self._request_log = request_log or RequestLog()
        self._max_body_bytes = max_body_bytes
        self._draining = False
        self._open_requests = 0
        self._idle = asyncio.Event()
        self._idle.set()

        app = web.Application(middlewares=[self._handle], client_max_size=max_body_bytes)
        app.on_response_prepare.append(self._add_headers)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._render_metrics)
        app.router.add_get("/version", self._version)
        app.router.add_get("/openapi.json", self._openapi)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        for path in PATHS:
            app.router.add_post(path, self._post)
        for path, method in self._admin_paths.items():
            app.router.add_route(method, path, self._administer)
        # With `handler_cancellation`, a client that leaves is noticed even while nothing is being written to it.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WORDS_S)

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> int:
        """Starts listening, and returns the port, which the system picks if `port` is 0."""
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=2048, ssl_context=tls).start()
        return self._runner.addresses[0][1]

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests, gives the open ones `timeout_s` to finish, ends the rest with an error, and stops."""
        self._draining = True
        try:
            await asyncio.wait_for(self._idle.wait(), timeout_s)
        except TimeoutError:
            if self.service:
                self.service.abort(ApiError(503, "The server is shutting down"))
        await self._runner.cleanup()

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key, turns errors into responses, and counts and logs the outcome."""
        request[_ID] = request_id(request.headers.get("X-Request-Id"))
        trace = request[_TRACE] = RequestTrace(id=request[_ID], wanted_prompt_chars=self._request_log.prompt_chars)
        client = request.remote
        status = _CLIENT_LEFT  # if the handler is cancelled
        try:
            if self._cors.is_preflight(request.method, request.headers):
                status = 204
                return web.Response(status=status)
            if request.path in self._admin_paths:
                self._admin_keys.check(request.headers)
            elif request.path not in self._open_paths:
                self._keys.check(request.headers)
            response = await handler(request)
            status = response.status if trace.error is None else trace.error.status
            return response
        except Exception as error:
            trace.error = _as_api_error(error, request)
            status = trace.error.status
            headers = {"Retry-After": "1"} if status == 429 else None
            return _json(trace.error.body(request.path), status, headers)
        finally:
            if request.path in PATHS and request.method != "OPTIONS":
                self._metrics.requests.labels(request.path, status).inc()
            is_probe = request.path == "/health" or (request.path == "/metrics" and status == 200)
            if not is_probe:
                self._request_log.write(
                    trace, id=request[_ID], method=request.method, path=request.path, status=status, client=client
                )

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if _ID not in request:  # aiohttp refused it before the middleware
            return
        response.headers["X-Request-Id"] = request[_ID]
        if request.path.startswith("/v1/messages"):
            response.headers["Request-Id"] = request[_ID]  # where Anthropic's clients look
        response.headers.update(self._cors.response_headers(request.method, request.headers))

    def _ready_service(self) -> Service:
        if self._draining:
            raise ApiError(503, "The server is shutting down")
        if self.follows:
            raise ApiError(503, "Send requests to host 0")
        if self.service is None:
            raise ApiError(503, "The server is still loading and warming up")
        if self.service.engine.failure:
            raise ApiError(503, "The engine has failed; the server's log says why")
        return self.service

    async def _health(self, request: web.Request) -> web.Response:
        if self._draining or not self.follows:
            self._ready_service()
        return _json({"status": "ok"})

    async def _render_metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=self._metrics.render(), headers=headers)

    async def _version(self, request: web.Request) -> web.Response:
        return _json({"version": __version__})

    async def _openapi(self, request: web.Request) -> web.Response:
        document = await asyncio.to_thread(lambda: self._openapi_document)  # deriving the schemas is slow
        return _json(document)

    @functools.cached_property
    def _openapi_document(self) -> dict[str, Any]:
        return openapi.document(needs_key=self._needs_key, open_paths=self._open_paths)

    async def _models(self, request: web.Request) -> web.Response:
        service = self._ready_service()
        return _json({"object": "list", "data": [service.model_card(name) for name in service.names]})

    async def _model(self, request: web.Request) -> web.Response:
        return _json(self._ready_service().model_card(request.match_info["name"]))

    async def _post(self, request: web.Request) -> web.StreamResponse:
        service = self._ready_service()
        self._open_requests += 1
        self._idle.clear()
        try:
            body = await self._read(request)
            async with service.open(request.path, body, request[_TRACE]) as reply:
                if isinstance(reply, dict):
                    return await _send_json(request, reply)
                return await _send_events(request, reply)
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self._idle.set()

    async def _administer(self, request: web.Request) -> web.Response:
        self._ready_service()
        assert self.admin is not None
        return _json(await self.admin.respond(request.path, request.query, await self._read(request)))

    async def _read(self, request: web.Request) -> bytes:
        too_large = ApiError(413, f"The body is larger than the limit of {self._max_body_bytes} bytes")
        if (request.content_length or 0) > self._max_body_bytes:
            raise too_large
        try:
            return await request.read()
        except web.HTTPRequestEntityTooLarge:  # chunked or compressed, so the header did not tell
            raise too_large from None
        except web.RequestPayloadError as error:
            raise ApiError(400, f"The body cannot be read: {error}") from None


async def _send_json(request: web.Request, reply: dict[str, Any]) -> web.StreamResponse:
    """Sends a whole reply. One that takes long to encode goes out in chunks, and other requests run between them."""
    pieces = large_json.pieces(reply)
    chunk, finished = _encode_for_one_turn(pieces)
    if finished:
        return web.Response(body=chunk, headers=_JSON_HEADERS)
    response = web.StreamResponse(headers=_JSON_HEADERS)
    try:
        await response.prepare(request)
        await response.write(chunk)
        while not finished:
            await asyncio.sleep(0)
            chunk, finished = _encode_for_one_turn(pieces)
            await response.write(chunk)
    except ConnectionError as error:
        request[_TRACE].error = _as_api_error(error, request)
    finally:
        # Freeing half a million logprobs at once holds the GIL for 0.1 s. This keeps them past the request's end.
        entries = [entry for array in large_json.long_arrays(reply) if isinstance(array[-1], dict) for entry in array]
        asyncio.get_running_loop().call_later(_FREE_AFTER_S, _free_gradually, entries)
    return response


def _free_gradually(entries: list[Any]) -> None:
    del entries[-_FREED_PER_TURN:]
    if entries:
        asyncio.get_running_loop().call_soon(_free_gradually, entries)


def _encode_for_one_turn(pieces: Iterator[str]) -> tuple[bytes, bool]:
    """Returns as many pieces as one turn on the event loop can make, and whether they were the last."""
    turn_ends_s = time.monotonic() + LOOP_TURN_S
    taken = []
    for piece in pieces:
        taken.append(piece)
        if time.monotonic() > turn_ends_s:
            return "".join(taken).encode(), False
    return "".join(taken).encode(), True


async def _send_events(request: web.Request, events: AsyncIterator[str]) -> web.StreamResponse:
    """Sends a stream. Its status line has gone out by the time anything fails, so a failure becomes its last event."""
    trace = request[_TRACE]
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        await response.prepare(request)
        try:
            async for text in events:
                for start in range(0, len(text), _WRITE_CHARS):
                    if start:
                        await asyncio.sleep(0)
                    await response.write(text[start : start + _WRITE_CHARS].encode())
        except ConnectionError:
            raise
        except Exception as error:
            trace.error = _as_api_error(error, request)
            await response.write(trace.error.event(request.path).encode())
    except ConnectionError as error:
        trace.error = _as_api_error(error, request)
    return response


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response(body, status=status, headers=headers, dumps=sse.to_json)


def _as_api_error(error: Exception, request: web.Request) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, error.reason)
    if isinstance(error, ConnectionError):
        return ApiError(_CLIENT_LEFT, "The connection was lost")
    logger.error("Request %s failed", request[_ID], exc_info=error)
    return ApiError(500, "Internal error; the server's log has the details")
