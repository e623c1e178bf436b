"""The engine's host side: takes requests from any thread, steps on its own, and notices when a step fails."""

import dataclasses
import functools
import itertools
import logging
import reprlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Literal

from tokenizers import Tokenizer

from dsv4jax.config import Encoder
from dsv4jax.engine.contract import Runner
from dsv4jax.engine.frontend.collector import Collector, IsOver
from dsv4jax.engine.frontend.intake import Intake, Prompt, check_prefix, pair_with_params
from dsv4jax.engine.frontend.output import OutputProcessor
from dsv4jax.engine.request import CachedPrefix, EngineFailed, InvalidRequest, Overloaded, Result, SamplingParams, Stats
from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.admission import AdmissionOrder
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.host_cache import HostCache
from dsv4jax.engine.scheduler.step_size import PrefillDelay
from dsv4jax.engine.step_thread import StepHooks, StepThread
from dsv4jax.engine.stepper import Stepper, Update

logger = logging.getLogger(__name__)

_DELIVERY_BATCH = 128  # a whole step's results at once would live long enough to set off full garbage collections


@dataclasses.dataclass(frozen=True)
class Handle:
    """What `submit` returns. Any thread may call `cancel`, which does nothing once the request has ended."""

    cancel: Callable[[], None]


class EngineCore:
    """The part of the engine that needs no JAX: it queues requests, steps a `Runner` and delivers results.

    Steps run on a background thread even for `generate`, so that an interrupt never lands in the middle of one.

    Args:
        runner: Computes the steps.
        tokenizer: Without one, prompts are token ids and results have no text.
        eos_token_id: The token that ends a sequence.
        chat_encoder: The release whose chat format the model was trained on.
        records_experts: Whether the runner reports the experts that each token chose.
        max_queue: How many requests may wait before `submit` refuses more.
        step_timeout_s: A step that takes longer, apart from compiling, fails the engine.
        prefix_cache: Whether requests reuse each other's prefixes.
        draft_length: Chooses how many draft tokens a step checks. Without it, a step checks none.
        admission_order: A hook that may depart from the order of arrival.
        prefill_delay: Bounds how long prefill may delay a running request's next token.
        host_cache_bytes: The size of the prefix cache's tier in host memory. The runner must be able to move its cache.
        kv_transfer: Whether `submit` takes `prefix` and `export`. That too needs such a runner.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        tokenizer: Tokenizer | None,
        eos_token_id: int,
        chat_encoder: Encoder = "first",
        records_experts: bool = False,
        max_queue: int = 4096,
        step_timeout_s: float = 120,
        prefix_cache: bool = True,
        draft_length: DraftLength | None = None,
        admission_order: AdmissionOrder | None = None,
        prefill_delay: PrefillDelay | None = None,
        host_cache_bytes: int | None = None,
        kv_transfer: bool = False,
    ):
        if max_queue < 1:
            raise ValueError(f"max_queue must be at least 1, got {max_queue}")
        if not step_timeout_s > 0:
            raise ValueError(f"step_timeout_s must be above 0, got {step_timeout_s}")
        if runner.cache_io is None and (kv_transfer or host_cache_bytes is not None):
            raise ValueError("kv_transfer and host_cache_bytes need a runner whose limits have moves_cache")
        self.limits = runner.limits
        self.tokenizer = tokenizer
        self.eos_token_id = eos_token_id
        self.chat_encoder = chat_encoder
        self.records_experts = records_experts
        self._max_queue = max_queue
        self._step_timeout_s = step_timeout_s
        self._is_compiling = lambda: runner.compiling
        self._block_words = {} if runner.cache_io is None else runner.cache_io.words
        # Two engines of one model can resume from each other's prefixes if this is equal.
        self.cache_format = runner.cache_io.format if runner.cache_io and kv_transfer else None
        # With `kv_transfer`, digests of the model with each named adapter, and under None of the plain model.
        self.model_identities: Mapping[str | None, Mapping[str, str]] = {}
        self._intake = Intake(self.limits, tokenizer, eos_token_id=eos_token_id, prefix_cache=prefix_cache)

        # These two belong to the stepping thread while there is one.
        self._scheduler = Scheduler(
            self.limits,
            prefix_cache=prefix_cache,
            draft_length=draft_length,
            admission_order=admission_order,
            prefill_delay=prefill_delay,
            host_cache=None if host_cache_bytes is None else HostCache(host_cache_bytes, self._block_words),
        )
        self._stepper = Stepper(runner, self._scheduler)

        # The lock guards all below. It is re-entrant, since callbacks run under it and may submit or cancel.
        self._lock = threading.Condition(threading.RLock())
        self._open: set[OutputProcessor] = set()  # still owed their last result
        self._arrived: list[OutputProcessor] = []
        self._cancelled: list[OutputProcessor] = []
        self._drop_cache = False
        self._before_drop: set[OutputProcessor] = set()  # the prefixes that these have brought go with the cache
        self._users: set[object] = set()  # who keeps the thread alive: `start`, and each call of `generate`
        self._stepping = False
        self._pause: Literal["draining", "frozen"] | None = None
        self._before_pause: set[OutputProcessor] = set()  # arrivals that a draining pause must still let in
        self._at_rest = False  # whether the thread has done all that the latest pause lets it do
        self._closed = False
        self._exiting = False
        self._failure: str | None = None
        self._stats = self._scheduler.stats()
        self._adapters: tuple[str, ...] = ()

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that a request can give as its `adapter`."""
        return self._adapters

    def unload_adapter(self, name: str) -> None:
        """Refuses new requests for a named adapter. Those that are open keep it to their end."""
        with self._lock:
            self._check_adapter(name)
            self._adapters = tuple(other for other in self._adapters if other != name)

    @property
    def failure(self) -> str | None:
        """Why the engine serves nothing more, or None while it is healthy."""
        return self._failure

    def stats(self) -> Stats:
        """Returns the state of the queue and the KV cache, and the totals so far."""
        with self._lock:
            return dataclasses.replace(self._stats, waiting=self._stats.waiting + len(self._arrived))

    def generate(
        self, prompts: Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Result]:
        """Completes the prompts, and returns their results in order.

        Args:
            prompts: Each is a string or a list of token ids.
            params: One for all prompts, or one for each. With `n`, a prompt has that many results in a row.

        Raises:
            InvalidRequest: Some request is invalid, and none has run.
            EngineFailed: A step raised or hung.
        """
        return self.complete("prompts", pair_with_params("prompts", prompts, params, default=SamplingParams()))

    def complete(
        self, name: str, requests: Sequence[tuple[Prompt, SamplingParams]], is_over: IsOver | None = None
    ) -> list[Result]:
        """Does the work of `generate` and `chat`. `name` is what errors call the requests."""
        call = Collector(is_over, self._cancel)
        try:
            call.prepare(self._intake, name, requests)
            with self._lock:
                self._enqueue(call.processors)
                self._add_user(call)
            call.wait()
        finally:
            self._remove_user(call, call.processors)
            call.processors.clear()
        if self._failure is not None:
            raise EngineFailed(self._failure)
        return call.results

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        on_result: Callable[[Result], None],
        cancelled: threading.Event | None = None,
        *,
        prefix: CachedPrefix | None = None,
        export: Future[CachedPrefix] | None = None,
    ) -> Handle:
        """Queues a request, to run once `start` has been called. It is slow for a long prompt or a large grammar.

        Args:
            prompt: A string or a list of token ids.
            params: How to sample.
            on_result: Gets each new piece of the completion on one of the engine's threads, and must not block.
                The last piece has a `finish_reason`.
            cancelled: If it is set before the request is queued, this call gives up. It then passes `on_result` one
                result, whose `finish_reason` is "abort", and returns a handle that does nothing.
            prefix: The KV cache of the prompt's start, from the `export` of an engine with the same weights.
            export: Gets the prompt's KV cache once that is computed. It is cancelled if the request ends before.

        Raises:
            InvalidRequest: The request can never be served.
            Overloaded: The queue is full.
            EngineFailed: The engine has failed or is closed.
        """
        self._check_room()  # before the slow part too, so that a refusal is quick
        if self.cache_format is None and not (prefix is None and export is None):
            raise InvalidRequest("prefix and export need an engine with kv_transfer")
        if prefix is not None:
            check_prefix(prefix, self._block_words)
        try:
            processor = self._intake.prepare(prompt, params, on_result, cancelled)
        except CancelledError:
            if export is not None:
                export.cancel()
            on_result(Result(finish_reason="abort"))
            return Handle(lambda: None)
        processor.request.prefix = prefix
        processor.request.export = export
        with self._lock:
            self._check_room()
            # Under the lock, so that an update which comes later finds the request and takes its prefix away.
            identity = processor.request.model_identity = self.model_identities.get(params.adapter)
            if prefix is not None and prefix.model_identity not in (None, identity):
                raise InvalidRequest("the prefix was computed with another config, other weights or another adapter")
            self._enqueue([processor])
        return Handle(functools.partial(self._cancel, [processor]))

    def start(self) -> None:
        """Runs submitted requests from now until `close`. The first call also indexes the vocabulary for grammars."""
        self._intake.warm_up()
        with self._lock:
            self._closed = False
            self._add_user(self)

    def close(self) -> None:
        """Aborts every open request and stops the thread. `submit` is refused until the next `start`."""
        with self._lock:
            self._closed = True
            still_open = list(self._open)
            if still_open:
                self._add_user(self)  # requests submitted before any `start` are owed a result too
        self._remove_user(self, still_open)

    def drop_prefix_cache(self) -> None:
        """Makes sure that no request submitted after this call reuses anything computed before it."""
        with self._lock:
            self._drop_cache = True
            self._before_drop |= self._open
            if not self._stepping and not self._arrived and self._failure is None:
                self._apply_changes()
            self._lock.notify_all()

    @property
    def paused(self) -> bool:
        """Whether `pause` has been called since the last `resume`."""
        return self._pause is not None

    def pause(self, drain: bool = False) -> None:
        """Holds new requests until `resume`, and returns once the devices are at rest.

        Args:
            drain: Whether the requests that came before run to their end first. Otherwise they stand still too.
        """
        with self._lock:
            if drain and not self.paused:
                self._before_pause = set(self._arrived)
            self._pause = "draining" if drain else "frozen"
            self._at_rest = False
            self._lock.notify_all()
            self._lock.wait_for(lambda: self._at_rest or not self._stepping or self._failure is not None)

    def resume(self) -> None:
        """Ends a pause."""
        with self._lock:
            self._pause = None
            self._lock.notify_all()

    def _offer_adapter(self, name: str) -> None:
        """Takes requests for an adapter that the runner has."""
        with self._lock:
            self._adapters = tuple(dict.fromkeys([*self._adapters, name]))

    def _adapters_in_use(self) -> set[str | None]:
        """Returns the adapters that an open request, or a new one, may need."""
        with self._lock:
            return {*self._adapters, *(processor.request.params.adapter for processor in self._open)}

    def _check_adapter(self, name: str | None) -> None:
        if name is not None and name not in self._adapters:
            served = ", ".join(map(repr, self._adapters)) or "none"
            raise InvalidRequest(f"adapter {reprlib.repr(name)} is not served; the engine has {served}")

    def _check_room(self) -> None:
        if self._failure is not None or self._closed:
            raise EngineFailed(self._failure or "the engine is closed")
        if self.stats().waiting >= self._max_queue:
            raise Overloaded(f"the queue is full: {self._max_queue} requests are waiting")

    def _enqueue(self, processors: list[OutputProcessor]) -> None:
        if self._failure is not None or self._exiting:
            raise EngineFailed(self._failure or "the process is exiting")
        for processor in processors:
            self._check_adapter(processor.request.params.adapter)
        self._arrived += processors
        self._open.update(processors)
        self._lock.notify_all()

    def _cancel(self, processors: Iterable[OutputProcessor]) -> None:
        with self._lock:
            self._cancelled += [processor for processor in processors if processor in self._open]
            self._lock.notify_all()

    def _add_user(self, user: object) -> None:
        self._users.add(user)
        if not (self._stepping or self._exiting) and self._failure is None:
            hooks = StepHooks(
                await_work=self._await_work,
                step=self._step,
                fail=self._fail,
                is_compiling=self._is_compiling,
                wind_down=self._wind_down,
            )
            StepThread(hooks, self._step_timeout_s).start()
            self._stepping = True

    def _remove_user(self, user: object, processors: list[OutputProcessor]) -> None:
        """Cancels the user's requests. The last user waits for the thread, so that the devices are then at rest."""
        with self._lock:
            self._cancel(processors)
            self._users.discard(user)
            self._lock.wait_for(lambda: self._users or not self._stepping or self._failure is not None)

    def _wind_down(self) -> None:
        self._exiting = True
        if self._lock.acquire(blocking=False):  # a callback that hangs would hold it
            self._lock.notify_all()
            self._lock.release()

    def _await_work(self) -> bool:
        with self._lock:
            while self._failure is None:
                if self._exiting:
                    self._cancel(self._open)
                    self._users.clear()
                self._apply_changes()
                if self._stepper.in_flight or not (self._stepper.idle or self._pause == "frozen"):
                    return True
                if self._cancelled or (self._arrived and not self.paused):
                    continue  # a callback has just asked for more
                if not self._users:
                    break
                self._at_rest = True
                self._lock.notify_all()
                self._lock.wait()
            self._stepping = False
            self._lock.notify_all()
            return False

    def _step(self) -> None:
        for updates in itertools.batched(self._stepper.step(launch=self._pause != "frozen"), _DELIVERY_BATCH):
            with self._lock:
                self._deliver(updates)

    def _apply_changes(self) -> None:
        if self._drop_cache:
            self._drop_cache = False
            self._scheduler.drop_prefix_cache()
            for processor in self._before_drop:
                processor.request.prefix = None
            self._before_drop.clear()
        # A pause holds new requests back, but one that is cancelled is still owed its last result.
        held = set(self._arrived).difference(self._cancelled, self._before_pause) if self.paused else set()
        self._before_pause = set()
        for processor in self._arrived:
            if processor not in held:
                self._stepper.add(processor)
        self._arrived = [processor for processor in self._arrived if processor in held]
        updates = [update for processor in self._cancelled for update in self._stepper.abort(processor)]
        self._cancelled.clear()
        self._deliver(updates)

    def _deliver(self, updates: Iterable[Update]) -> None:
        # This comes first, so that whoever sees a request end also sees its pages returned.
        self._stats = self._scheduler.stats()
        for processor, result in updates:
            self._call_back(processor, result)

    def _call_back(self, processor: OutputProcessor, result: Result) -> None:
        if processor not in self._open:
            return
        if result.finish_reason:
            self._open.remove(processor)
            if export := processor.request.export:
                export.cancel()
        try:
            processor.on_result(result)
        except Exception:
            logger.exception("on_result raised, so its request is cancelled")
            self._cancel([processor])

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason  # before the lock, which a callback that hangs would hold
        with self._lock:
            for processor in list(self._open):
                self._call_back(processor, Result(finish_reason="error", error=self._failure))
            self._lock.notify_all()
