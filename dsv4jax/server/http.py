"""The HTTP front: routes, the API key, health and shutdown."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import AsyncIterator
from typing import Any

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from dsv4jax.server import sse
from dsv4jax.server.errors import ApiError
from dsv4jax.server.metrics import Metrics
from dsv4jax.server.service import PATHS, Service
from dsv4jax.server.wire.limits import MAX_BODY_BYTES

_log = logging.getLogger(__name__)

_CLIENT_LEFT = 499
_LAST_WORDS_S = 2.0  # for the errors of aborted streams to reach their clients
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Server:
    """Listens from `start` on, and answers 503 until `service` is set."""

    def __init__(self, metrics: Metrics, *, api_key: str | None = None, max_body_bytes: int = MAX_BODY_BYTES) -> None:
        self.service: Service | None = None
        self.follows = False  # another host takes the requests, so this one answers only /health
        self._metrics = metrics
        self._key_digest = _digest(api_key) if api_key else None
        self._max_body_bytes = max_body_bytes
        self._draining = False
        self._open_requests = 0
        self._idle = asyncio.Event()
        self._idle.set()
        app = web.Application(middlewares=[self._guard], client_max_size=max_body_bytes)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._render_metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        for path in PATHS:
            app.router.add_post(path, self._post)
        # With `handler_cancellation`, a client that leaves is noticed even while nothing is being written to it.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WORDS_S)

    async def start(self, host: str, port: int) -> int:
        """Returns the port, which the system picks if `port` is 0."""
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=2048).start()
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

    def _ready(self) -> Service:
        if self._draining:
            raise ApiError(503, "The server is shutting down")
        if self.follows:
            raise ApiError(503, "Send requests to host 0")
        if self.service is None:
            raise ApiError(503, "The server is still loading and warming up")
        if self.service.engine.failure:
            raise ApiError(503, "The engine has failed; the server's log says why")
        return self.service

    def _check_key(self, request: web.Request) -> None:
        if self._key_digest is None or request.path == "/health":
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(_digest(key), self._key_digest) for key in offered):
            raise ApiError(401, "The API key is missing or wrong")

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        status = _CLIENT_LEFT
        try:
            self._check_key(request)
            response = await handler(request)
            status = response.outcome if isinstance(response, _EventStream) else response.status
            return response
        except Exception as error:
            refusal = _as_api_error(error)
            status = refusal.status
            return _json(refusal.body(request.path), status, {"Retry-After": "1"} if status == 429 else None)
        finally:
            if request.path in PATHS:
                self._metrics.requests.labels(request.path, status).inc()

    async def _health(self, request: web.Request) -> web.Response:
        if self._draining or not self.follows:
            self._ready()
        return _json({"status": "ok"})

    async def _render_metrics(self, request: web.Request) -> web.Response:
        return web.Response(
            body=self._metrics.render(), headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        )

    async def _models(self, request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._ready().model_card()]})

    async def _model(self, request: web.Request) -> web.Response:
        service = self._ready()
        if request.match_info["name"] != service.model:
            raise ApiError(404, f"Only the model {service.model!r} is served here", "model")
        return _json(service.model_card())

    async def _post(self, request: web.Request) -> web.StreamResponse:
        service = self._ready()
        self._open_requests += 1
        self._idle.clear()
        try:
            async with service.open(request.path, await self._read(request)) as reply:
                return _json(reply) if isinstance(reply, dict) else await _EventStream().send(request, reply)
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self._idle.set()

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


class _EventStream(web.StreamResponse):
    def __init__(self) -> None:
        super().__init__(headers=_STREAM_HEADERS)
        self.outcome = 200

    async def send(self, request: web.Request, events: AsyncIterator[str]) -> "_EventStream":
        try:
            await self.prepare(request)
            try:
                async for text in events:
                    await self.write(text.encode())
            except ConnectionError:
                raise
            except Exception as error:
                failure = _as_api_error(error)
                self.outcome = failure.status
                await self.write(failure.event(request.path).encode())
        except ConnectionError:
            self.outcome = _CLIENT_LEFT
        return self


def _digest(key: str) -> bytes:
    """Keys are compared by digest, so that the time taken does not tell their length either."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response(body, status=status, headers=headers, dumps=sse.to_json)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, error.reason)
    if isinstance(error, ConnectionError):
        return ApiError(_CLIENT_LEFT, "The connection was lost")
    _log.error("A request failed", exc_info=error)
    return ApiError(500, "Internal error; the server's log has the details")
