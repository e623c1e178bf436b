"""The routes with which a trainer steers the server. They have vLLM's names, and a key of their own."""

import asyncio
import logging
import reprlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

import pydantic

from dsv4jax.server.errors import ApiError, invalid
from dsv4jax.server.service import Body, Service
from dsv4jax.server.wire.fields import Fields, parse_body
from dsv4jax.server.wire.validation import Array, Hint, Options
from dsv4jax.server.workers import Workers

logger = logging.getLogger(__name__)

type WeightsKind = Literal["checkpoint", "adapter"]
# Serves the weights in a folder. If it raises, nothing has changed; `ValueError` and `OSError` mean bad input.
type LoadFolder = Callable[[WeightsKind, str], None]

METHODS = {
    "/pause": "POST",
    "/resume": "POST",
    "/is_paused": "GET",
    "/abort_requests": "POST",
    "/reset_prefix_cache": "POST",
    "/update_weights": "POST",
    "/v1/load_lora_adapter": "POST",
    "/sleep": "POST",
    "/wake_up": "POST",
}


class _Pause(Options):
    model_config = pydantic.ConfigDict(strict=False)  # a query string holds only text

    mode: Literal["abort", "wait", "keep"] | None = None
    wait_for_inflight_requests: bool = False  # the older spelling of the mode "wait"
    clear_cache: bool = True


class _Abort(Options):
    request_ids: Array[str] | None = None


class _UpdateInfo(Options):
    weights_path: str


class _UpdateWeights(Options):
    update_info: _UpdateInfo


class _LoadAdapter(Options):
    lora_name: str
    lora_path: str
    load_inplace: Hint = None  # the adapter always takes the place of the one being served


class Admin:
    """Carries out a trainer's requests.

    Args:
        service: The service to steer.
        load_folder: Loads new weights. Without it, updates are refused.
    """

    def __init__(self, service: Service, load_folder: LoadFolder | None = None) -> None:
        self._service = service
        self._engine = service.engine
        self._load_folder = load_folder
        # With one thread, pauses, resumes and updates happen in turn, and each runs to its end if its client leaves.
        self._in_turn = Workers(1, "admin")

    async def respond(self, path: str, query: Mapping[str, str], body: bytes) -> Body:
        """Answers a request to one of `METHODS`, whose arguments may be in its query or its body. Raises `ApiError`."""
        handlers: dict[str, tuple[type[Options], Callable[[Any], Awaitable[Body]]]] = {
            "/pause": (_Pause, self._pause),
            "/resume": (Options, self._resume),
            "/is_paused": (Options, self._is_paused),
            "/abort_requests": (_Abort, self._abort_requests),
            "/reset_prefix_cache": (Options, self._reset_prefix_cache),
            "/update_weights": (_UpdateWeights, self._update_weights),
            "/v1/load_lora_adapter": (_LoadAdapter, self._load_adapter),
        }
        if path not in handlers:
            problem = "JAX keeps the GPU memory that it has taken until the process ends"
            raise ApiError(501, f"{path} is not supported: {problem}. Use --gpu_memory_utilization to share a GPU")
        schema, handler = handlers[path]
        return await handler(Fields({**query, **parse_body(body or b"{}").given}).validate(schema))

    async def _pause(self, request: _Pause) -> Body:
        if request.wait_for_inflight_requests and request.mode not in (None, "wait"):
            raise invalid("wait_for_inflight_requests", "conflicts with 'mode'")
        mode = request.mode or ("wait" if request.wait_for_inflight_requests else "abort")

        async def pause() -> None:
            await self._in_turn.run(self._engine.pause, mode == "wait")
            if mode == "abort":
                self._service.abort_requests()
            if request.clear_cache:
                self._engine.drop_prefix_cache()

        await asyncio.shield(pause())
        return {"status": "paused"}

    async def _resume(self, request: Options) -> Body:
        await self._in_turn.run(self._engine.resume)
        return {"status": "resumed"}

    async def _is_paused(self, request: Options) -> Body:
        return {"is_paused": self._engine.paused}

    async def _abort_requests(self, request: _Abort) -> Body:
        return {"status": "aborted", "aborted": self._service.abort_requests(request.request_ids or None)}

    async def _reset_prefix_cache(self, request: Options) -> Body:
        self._engine.drop_prefix_cache()
        return {"success": True}

    async def _update_weights(self, request: _UpdateWeights) -> Body:
        await self._in_turn.run(self._load, "checkpoint", request.update_info.weights_path)
        return {"message": "Weights updated"}

    async def _load_adapter(self, request: _LoadAdapter) -> Body:
        if request.lora_name not in self._service.names:
            problem = f"one adapter serves every request, so its name must be the model's, {self._service.model!r}"
            raise invalid("lora_name", f"is {reprlib.repr(request.lora_name)}, but {problem}")
        await self._in_turn.run(self._load, "adapter", request.lora_path)
        return {"message": "Adapter updated"}

    def _load(self, kind: WeightsKind, path: str) -> None:
        """Loads while no step runs, so that a load which runs out of device memory cannot take a step with it."""
        if self._load_folder is None:
            raise ApiError(400, "This server loads no weights, since it was started without --weights_dir")
        was_paused = self._engine.paused
        self._engine.pause()
        try:
            self._load_folder(kind, path)
        except (ValueError, OSError) as error:
            raise ApiError(400, f"The weights stay as they were: {error}") from None
        except Exception as error:
            logger.exception("Loading the %s %r failed", kind, path)
            raise ApiError(500, f"The weights stay as they were: {error}") from None
        finally:
            if not was_paused:
                self._engine.resume()
        logger.info("Serving the %s %r", kind, path)
