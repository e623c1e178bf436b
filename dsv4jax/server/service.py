"""Request bodies in, reply bodies or events out. Knows nothing of HTTP but paths and status codes."""

import asyncio
import contextlib
import functools
import reprlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import EngineFailed, InvalidRequest, Overloaded, SamplingParams
from dsv4jax.server.chat_format.prompt import ChatFormat
from dsv4jax.server.errors import ApiError, invalid
from dsv4jax.server.generation import Generation, Mailbox
from dsv4jax.server.metrics import Metrics
from dsv4jax.server.routes import chat, completions, messages, responses, tokenize
from dsv4jax.server.wire.fields import Fields, parse_body
from dsv4jax.server.wire.reply import PreparedRequest
from dsv4jax.server.wire.vocabulary import Vocabulary
from dsv4jax.server.workers import Workers

type Body = dict[str, Any]

PATHS = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
)
_LARGE_BODY_BYTES = 2**18


class Service:
    """Serves one engine, on one event loop.

    `is_0731` says that the checkpoint is of the 0731 release, which words reasoning effort differently.
    """

    def __init__(
        self, engine: EngineCore, model: str, *, is_0731: bool = False, metrics: Metrics | None = None
    ) -> None:
        self.engine, self.model = engine, model
        self._created = int(time.time())
        self._metrics = metrics or Metrics()
        self._metrics.watch(engine.stats)
        self._vocabulary = Vocabulary(engine.tokenizer, engine.limits.vocab_size, engine.limits.max_context)
        self._format = ChatFormat.of(model, self._vocabulary, is_0731)
        if engine.tokenizer is not None:
            # The engine indexes its vocabulary for the first grammar, holding the GIL. Better now than amid streams.
            engine.submit([0], SamplingParams(max_tokens=1, grammar="start: /./"), lambda result: None).cancel()
        self._generations: set[Generation] = set()
        # Large bodies get threads of their own, so that small ones never queue behind them.
        self._workers = Workers(8, "request")
        self._large_workers = Workers(2, "large-request")

    def model_card(self) -> Body:
        return {
            "id": self.model,
            "object": "model",
            "created": self._created,
            "owned_by": "dsv4jax",
            "max_model_len": self.engine.limits.max_context,
        }

    async def respond(self, path: str, body: bytes | Mapping[str, Any]) -> Body:
        """Runs a request to its whole reply. Raises `ApiError`."""
        async with self.open(path, body) as reply:
            if not isinstance(reply, dict):
                raise invalid("stream", "is supported only over HTTP")
            return reply

    @contextlib.asynccontextmanager
    async def open(self, path: str, body: bytes | Mapping[str, Any]) -> AsyncIterator[Body | AsyncIterator[str]]:
        """Gives the whole reply, or the events of a streamed one. Leaving cancels whatever still runs."""
        generation = Generation(self.engine, self._mailbox, self._metrics)
        self._generations.add(generation)
        try:
            large = isinstance(body, bytes) and len(body) > _LARGE_BODY_BYTES
            workers = self._large_workers if large else self._workers
            job = await workers.run(self._start, path, body, generation)
            if not isinstance(job, PreparedRequest):
                yield job
                return
            async with contextlib.aclosing(self._events(job, generation)) as events:
                if job.stream:
                    yield events
                    return
                async for _ in events:
                    pass
            scored = job.sequences[0][1].logprobs is not None or job.sequences[0][1].prompt_logprobs is not None
            yield await workers.run(job.reply.body) if scored else job.reply.body()
        finally:
            generation.close()
            self._generations.discard(generation)

    def abort(self, error: ApiError) -> None:
        """Ends every open request with `error`."""
        for generation in self._generations:
            generation.fail(error)

    def close(self) -> None:
        self._workers.close()
        self._large_workers.close()

    @functools.cached_property
    def _mailbox(self) -> Mailbox:
        return Mailbox(asyncio.get_running_loop())

    def _start(self, path: str, body: bytes | Mapping[str, Any], generation: Generation) -> PreparedRequest | Body:
        try:
            job = self._prepare(path, parse_body(body))
            if isinstance(job, PreparedRequest):
                generation.submit(job.sequences, eager=job.stream or job.watch)
            return job
        except InvalidRequest as error:
            raise ApiError(400, str(error)) from None
        except Overloaded as error:
            raise ApiError(429, str(error)) from None
        except EngineFailed as error:
            raise ApiError(503, str(error)) from None

    def _prepare(self, path: str, fields: Fields) -> PreparedRequest | Body:
        if (model := fields.take("model", str)) and model != self.model:
            raise ApiError(404, f"The model {reprlib.repr(model)} is not served here; {self.model!r} is", "model")
        match path:
            case "/v1/completions":
                return completions.prepare(fields, self.model, self._vocabulary)
            case "/v1/chat/completions":
                return chat.prepare(fields, self._chat())
            case "/v1/responses":
                return responses.prepare(fields, self._chat())
            case "/v1/messages":
                return messages.prepare(fields, self._chat())
            case "/v1/messages/count_tokens":
                return messages.count_tokens(fields, self._chat())
            case "/tokenize":
                return tokenize.tokenize(fields, self._vocabulary, self._chat)
            case "/detokenize":
                return tokenize.detokenize(fields, self._vocabulary)
        raise ApiError(404, f"There is no endpoint {reprlib.repr(path)}")

    def _chat(self) -> ChatFormat:
        if self._format is None:
            raise ApiError(400, "This model has no tokenizer with V4's chat markers; use /v1/completions")
        return self._format

    async def _events(self, job: PreparedRequest, generation: Generation) -> AsyncGenerator[str]:
        while generation.running:
            events = ""
            for index, result in (await generation.read()).items():
                if result.prompt_logprobs:  # as long as the prompt, so too slow for the loop
                    events += await self._workers.run(job.reply.feed, index, result)
                else:
                    events += job.reply.feed(index, result)
                if job.reply.finished(index):
                    generation.finish(index)
            if job.stream and not generation.running:
                events += job.reply.last_events()
            if events:
                yield events
