"""The engine's host side: takes requests from any thread, steps on its own, and notices when a step fails."""

import dataclasses
import functools
import itertools
import logging
import queue
import reprlib
import threading
from collections.abc import Callable, Iterable, Sequence

from tokenizers import Tokenizer

from dsv4jax.engine.contract import Runner
from dsv4jax.engine.frontend.intake import Intake, Prompt
from dsv4jax.engine.frontend.output import OutputProcessor
from dsv4jax.engine.request import EngineFailed, InvalidRequest, Overloaded, Result, SamplingParams, Stats
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.routing_order import RoutingAwareOrder
from dsv4jax.engine.scheduler.scheduler import Scheduler
from dsv4jax.engine.stepper import Stepper, Update

_log = logging.getLogger(__name__)

_DELIVERY_BATCH = 128  # a whole step's results at once would live long enough to set off full garbage collections


@dataclasses.dataclass(frozen=True)
class Handle:
    cancel: Callable[[], None]  # thread-safe, and does nothing once the request has ended


class EngineCore:
    """Steps run on a background thread even for `generate`, so that an interrupt never lands in the middle of one."""

    def __init__(
        self,
        runner: Runner,
        *,
        tokenizer: Tokenizer | None,
        eos_token_id: int,
        max_queue: int = 4096,
        step_timeout_s: float = 120,
        prefix_cache: bool = True,
        draft_length: DraftLength | None = None,
        leveller: RoutingAwareOrder | None = None,
    ):
        if max_queue < 1:
            raise ValueError(f"max_queue must be at least 1, got {max_queue}")
        if not step_timeout_s > 0:
            raise ValueError(f"step_timeout_s must be above 0, got {step_timeout_s}")
        self.limits = runner.limits
        self.tokenizer = tokenizer
        self.eos_token_id = eos_token_id
        self._max_queue = max_queue
        self._step_timeout_s = step_timeout_s
        self._intake = Intake(self.limits, tokenizer, eos_token_id, prefix_cache)

        # These two belong to the stepping thread while there is one.
        self._scheduler = Scheduler(
            self.limits, prefix_cache=prefix_cache, draft_length=draft_length, leveller=leveller
        )
        self._stepper = Stepper(runner, self._scheduler)

        # Guards all below. Re-entrant, since callbacks run under it and may submit or cancel.
        self._lock = threading.Condition(threading.RLock())
        self._open: set[OutputProcessor] = set()  # still owed their last result
        self._arrived: list[OutputProcessor] = []
        self._cancelled: list[OutputProcessor] = []
        self._drop_cache = False
        self._users: set[object] = set()  # who keeps the thread alive: `start`, and each call of `generate`
        self._stepping = False
        self._closed = False
        self._current_step: object | None = None  # a new object for each, while it runs
        self._failure: str | None = None
        self._stats = self._scheduler.stats()

    @property
    def failure(self) -> str | None:
        """Why the engine serves nothing more, or None while it is healthy."""
        return self._failure

    def stats(self) -> Stats:
        with self._lock:
            return dataclasses.replace(self._stats, waiting=self._stats.waiting + len(self._arrived))

    def generate(
        self, prompts: Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Result]:
        """Completes the prompts, and returns their results in order. If any is invalid, none runs."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise InvalidRequest(f"prompts must be a list of strings or of token-id lists, got {reprlib.repr(prompts)}")
        prompts = list(prompts)
        if not isinstance(params, Sequence):
            params = [SamplingParams() if params is None else params] * len(prompts)
        if len(params) != len(prompts):
            raise InvalidRequest(f"got {len(prompts)} prompts but {len(params)} SamplingParams")

        results = [Result() for _ in prompts]
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()

        def collect(result: Result, delta: Result) -> None:
            result.extend(delta)
            if delta.finish_reason:
                ended.put(None)

        completions = []
        for index, (prompt, options, result) in enumerate(zip(prompts, params, results, strict=True)):
            try:
                completions.append(self._intake.prepare(prompt, options, functools.partial(collect, result)))
            except InvalidRequest as error:
                raise InvalidRequest(f"prompts[{index}]: {error}") from None
        try:
            with self._lock:
                self._enqueue(completions)
                self._join(ended)
            for _ in completions:
                ended.get()
        finally:
            self._leave(ended, completions)
        if self._failure is not None:
            raise EngineFailed(self._failure)
        return results

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        on_result: Callable[[Result], None],
        cancelled: threading.Event | None = None,
    ) -> Handle:
        """Queues a request, to run once `start` has been called. Slow for a long prompt or a large grammar.

        `on_result` gets each new piece of the completion on one of the engine's threads, and must not block.
        The last piece has a `finish_reason`. If `cancelled` is set before the request is queued, this call gives up:
        it passes `on_result` one result, whose `finish_reason` is "abort", and returns a handle that does nothing.
        """
        self._check_room()  # before the slow part too, so that a refusal is quick
        completion = self._intake.prepare(prompt, params, on_result)
        if cancelled is not None and cancelled.is_set():
            on_result(Result(finish_reason="abort"))
            return Handle(lambda: None)
        with self._lock:
            self._check_room()
            self._enqueue([completion])
        return Handle(functools.partial(self._cancel, [completion]))

    def start(self) -> None:
        with self._lock:
            self._closed = False
            self._join(self)

    def close(self) -> None:
        """Aborts every open request and stops the thread. `submit` is refused until the next `start`."""
        with self._lock:
            self._closed = True
            still_open = list(self._open)
            self._join(self)  # requests submitted before any `start` are owed a result too
        self._leave(self, still_open)

    def drop_prefix_cache(self) -> None:
        """No request submitted after this call reuses anything computed before it."""
        with self._lock:
            self._drop_cache = True
            if not self._stepping and not self._arrived and self._failure is None:
                self._apply_changes()
            self._lock.notify_all()

    def _check_room(self) -> None:
        if self._failure is not None or self._closed:
            raise EngineFailed(self._failure or "the engine is closed")
        if self.stats().waiting >= self._max_queue:
            raise Overloaded(f"the queue is full: {self._max_queue} requests are waiting")

    def _enqueue(self, completions: list[OutputProcessor]) -> None:
        if self._failure is not None:
            raise EngineFailed(self._failure)
        self._arrived += completions
        self._open.update(completions)
        self._lock.notify_all()

    def _cancel(self, completions: list[OutputProcessor]) -> None:
        with self._lock:
            self._cancelled += [completion for completion in completions if completion in self._open]
            self._lock.notify_all()

    def _join(self, user: object) -> None:
        self._users.add(user)
        if not self._stepping and self._failure is None:
            threading.Thread(target=self._run, name="dsv4jax-engine", daemon=True).start()
            self._stepping = True

    def _leave(self, user: object, completions: list[OutputProcessor]) -> None:
        """The last user waits for the thread to stop, so that nothing touches the devices afterwards."""
        with self._lock:
            self._cancel(completions)
            self._users.discard(user)
            self._lock.wait_for(lambda: self._users or not self._stepping or self._failure is not None)

    def _run(self) -> None:
        stopped = threading.Event()
        threading.Thread(target=self._watch, args=(stopped,), name="dsv4jax-watchdog", daemon=True).start()
        try:
            while self._await_work():
                self._current_step = object()
                for updates in itertools.batched(self._stepper.step(), _DELIVERY_BATCH):
                    with self._lock:
                        self._deliver(updates)
                self._current_step = None
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            _log.exception("A step failed")
            self._fail(f"a step failed: {type(error).__name__}: {error}")
        finally:
            stopped.set()

    def _await_work(self) -> bool:
        with self._lock:
            while self._failure is None:
                self._apply_changes()
                if not self._stepper.idle:
                    return True
                if self._arrived or self._cancelled:
                    continue  # a callback has just asked for more
                if not self._users:
                    break
                self._lock.wait()
            self._stepping = False
            self._lock.notify_all()
            return False

    def _apply_changes(self) -> None:
        if self._drop_cache:
            self._scheduler.drop_prefix_cache()
        arrived, cancelled = self._arrived, self._cancelled
        self._arrived, self._cancelled, self._drop_cache = [], [], False
        for completion in arrived:
            self._stepper.add(completion)
        self._deliver([update for completion in cancelled for update in self._stepper.abort(completion)])

    def _deliver(self, updates: Iterable[Update]) -> None:
        # First, so that whoever sees a request end also sees its pages returned.
        self._stats = self._scheduler.stats()
        for completion, result in updates:
            self._call_back(completion, result)

    def _call_back(self, completion: OutputProcessor, result: Result) -> None:
        if completion not in self._open:
            return
        if result.finish_reason:
            self._open.remove(completion)
        try:
            completion.on_result(result)
        except Exception:
            _log.exception("on_result raised, so its request is cancelled")
            self._cancel([completion])

    def _watch(self, stopped: threading.Event) -> None:
        # Counts its own waits and not the clock, so that suspending the process does not look like a hang.
        tick_s = min(self._step_timeout_s / 4, 1)
        watched, waited_s = None, 0.0
        while not stopped.wait(tick_s):
            step = self._current_step
            watched, waited_s = step, waited_s + tick_s if step is not None and step is watched else 0.0
            if waited_s >= self._step_timeout_s:
                _log.error("A step has hung for more than %g s", self._step_timeout_s)
                self._fail(f"a step has hung for more than {self._step_timeout_s:g} s")
                return

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason  # before the lock, which a callback that hangs would hold
        with self._lock:
            for completion in list(self._open):
                self._call_back(completion, Result(finish_reason="error", error=self._failure))
            self._lock.notify_all()
