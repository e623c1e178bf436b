"""Decides which requests run on which device, and which of their tokens go into each step."""

import bisect
import dataclasses
import itertools
import operator

from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import Admission, Limits, Span, min_window_blocks, pages_for
from dsv4jax.engine.request import Stats
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.prefix_cache import Match, PrefixCache, reusable_pages
from dsv4jax.engine.scheduler.routing_order import RoutingAwareOrder
from dsv4jax.engine.scheduler.sequence import Job

_MAX_OVERTAKES = 64  # then a request that does not fit holds up the queue until it does
_MAX_PASSED_OVER = 16  # requests that do not fit, in one look at the queue
# A device's load is counted in running requests.
_PREFILL_TOKENS_PER_REQUEST = 1024
_AFFINITY_REQUESTS = 4  # how much more load any prefix hit is worth, beside the prefill that it saves

_by_arrival = operator.attrgetter("arrival")


@dataclasses.dataclass(slots=True)
class Step:
    admissions: list[Admission] = dataclasses.field(default_factory=list)
    spans: list[Span] = dataclasses.field(default_factory=list)
    jobs: list[Job] = dataclasses.field(default_factory=list)  # one for each span


class _Device:
    def __init__(self, index: int, limits: Limits):
        self.index = index
        self.cache = PrefixCache(limits)
        self.free_slots = list(reversed(range(limits.slots)))
        self.running: list[Job] = []  # oldest first
        self.backlog = 0  # prefill tokens; kept up only while admitting
        self.prefill_turns = 0


def _check(limits: Limits) -> None:
    for name, value in dataclasses.asdict(limits).items():
        if value < 1 and name != "draft_tokens":
            raise ValueError(f"{name} must be at least 1, got {value}")
    if limits.pages < (pages := pages_for(limits.max_context)):
        raise ValueError(f"a context of {limits.max_context} tokens needs {pages} pages a device, got {limits.pages}")
    if limits.window_blocks < (blocks := min_window_blocks(limits.slots, limits.chunk_size, limits.window)):
        raise ValueError(
            f"{limits.slots} slots, chunks of {limits.chunk_size} tokens and a window of {limits.window} need "
            f"{blocks} window blocks a device, got {limits.window_blocks}"
        )


class Scheduler:
    """Used from one thread. The caller launches each step that `plan` returns before calling anything else.

    At most one earlier step may be unread when `plan` is called.
    """

    def __init__(
        self,
        limits: Limits,
        *,
        prefix_cache: bool = True,
        draft_length: DraftLength | None = None,
        leveller: RoutingAwareOrder | None = None,
    ):
        _check(limits)
        self._draft_length, self._leveller = draft_length, leveller
        self._limits = limits
        self._prefix_cache = prefix_cache
        self._devices = [_Device(index, limits) for index in range(limits.dp_size)]
        self._waiting: list[Job] = []  # oldest first
        self._promised: dict[bytes, Job] = {}  # pages that a running prefill has yet to reach, by digest
        self._may_admit = False  # something has changed since the last look at the queue
        self._constrained = 0  # running requests with a grammar
        self._turns = itertools.count()
        self._arrivals = self._steps = self._preemptions = 0
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._guesses = self._accepted = 0

    def add(self, job: Job) -> None:
        job.arrival = self._arrivals
        self._arrivals += 1
        self._waiting.append(job)
        self._may_admit = True

    def remove(self, job: Job) -> None:
        """Frees all that a finished or cancelled job holds, even while a step that includes it runs."""
        if job.device >= 0:
            self._release(job)
        else:
            del self._waiting[bisect.bisect_left(self._waiting, job.arrival, key=_by_arrival)]
            self._may_admit = True

    def record(self, job: Job, token: int) -> None:
        """Takes the token that a step sampled for the job, which may have been preempted since."""
        job.tokens.append(token)
        job.in_flight -= 1
        self._generated_tokens += 1

    def record_guess(self, job: Job, depth: int, token: int, reached: bool, accepted: bool) -> None:
        """Takes the check of a guess. If it was right, `token` was sampled after it."""
        job.guessed -= 1
        self._guesses += 1
        if reached and self._draft_length:
            self._draft_length.record(depth, accepted)
        if accepted:
            job.tokens.append(token)
            job.computed += job.device >= 0
            self._generated_tokens += 1
            self._accepted += 1

    def plan(self) -> Step:
        """The next step. It has no spans if nothing can run until the last step has been read."""
        step = Step()
        if self._may_admit:
            self._admit()
        drafts = self._choose_drafts()
        for device in self._devices:
            first = len(step.jobs)
            self._plan_device(device, step, drafts)
            # Only now, so that nothing a span writes or reads is given to another span of the same step.
            device.cache.advance(step.jobs[first:])
        self._steps += bool(step.spans)
        return step

    def drop_prefix_cache(self) -> None:
        for device in self._devices:
            device.cache.clear()
            for job in device.running:
                job.publishes = False  # whatever it computes next builds on what was dropped
        self._promised.clear()
        self._may_admit = True

    def mostly_constrained(self) -> bool:
        """Whether at least half of the running requests follow a grammar."""
        return 2 * self._constrained >= sum(len(device.running) for device in self._devices)

    def stats(self) -> Stats:
        return Stats(
            running=sum(len(device.running) for device in self._devices),
            waiting=len(self._waiting),
            pages=self._limits.pages * self._limits.dp_size,
            pages_held=sum(device.cache.pages.held for device in self._devices),
            pages_cached=sum(device.cache.pages.cached for device in self._devices),
            steps_total=self._steps,
            prompt_tokens_total=self._prompt_tokens,
            cached_tokens_total=self._cached_tokens,
            generated_tokens_total=self._generated_tokens,
            preemptions_total=self._preemptions,
            draft_tokens_total=self._guesses,
            accepted_tokens_total=self._accepted,
        )

    def _choose_drafts(self) -> int:
        """One length for all, since every device waits for the busiest."""
        requests = max(len(device.running) for device in self._devices)
        if not (self._draft_length and requests):
            return 0
        fitting = min(self._limits.rows, self._limits.chunk_size) // requests - 1
        return self._draft_length.choose(requests, max(fitting, 0))

    def _admit(self) -> None:
        self._may_admit = False
        free_slots = sum(len(device.free_slots) for device in self._devices)
        if not (free_slots and self._waiting):
            return
        for device in self._devices:
            device.backlog = sum(max(len(job.tokens) - job.computed - 1, 0) for job in device.running)
        while self._leveller and 0 < free_slots < len(self._waiting):
            job = self._waiting[index := self._leveller.pick(self._waiting)]
            if self._awaits_prefix(job) or not self._place(job):
                break
            for older in self._waiting[:index]:
                older.overtaken += 1
            del self._waiting[index]
            free_slots -= 1
        kept: list[Job] = []
        passed_over: list[Job] = []
        seen = 0
        for job in self._waiting:
            if not free_slots or len(passed_over) == _MAX_PASSED_OVER:
                break
            if any(older.overtaken >= _MAX_OVERTAKES for older in passed_over):
                break
            seen += 1
            if self._awaits_prefix(job):
                kept.append(job)
            elif self._place(job):
                free_slots -= 1
                for older in passed_over:
                    older.overtaken += 1
            else:
                kept.append(job)
                passed_over.append(job)
        self._waiting[:seen] = kept

    def _awaits_prefix(self, job: Job) -> bool:
        """Lets a request wait, once, for a prefill of the same prefix, as when one prompt is sampled many times."""
        if job.awaited is None and self._promised:
            for page in reversed(range(reusable_pages(job))):
                leader = self._promised.get(job.digests[page])
                # A much longer prompt may itself be kept waiting for longer than this one would take.
                if leader is not None and len(leader.tokens) <= 2 * len(job.tokens):
                    job.awaited = job.digests[page]
                    leader.branches.add(page + 1)
                    break
        if job.awaited is not None and job.awaited not in self._promised:
            job.awaited = b""
        return bool(job.awaited)

    def _place(self, job: Job) -> bool:
        if self._prefix_cache:
            job.hash_pages()
        options = []
        for device in self._devices:
            if device.free_slots:
                match = device.cache.match(job)
                # The margin lets the others decode for a while before this one would be preempted again.
                if device.cache.pages_needed(job, match) + len(device.running) // 4 <= device.cache.pages.available:
                    options.append((device, match))
        if not options:
            return False
        device, match = min(options, key=lambda option: self._cost(*option))
        device.cache.attach(job, match)
        job.device, job.slot = device.index, device.free_slots.pop()
        job.announced, job.publishes = False, self._prefix_cache
        bisect.insort(device.running, job, key=_by_arrival)
        self._constrained += job.allowed is not None
        if self._leveller:
            self._leveller.enter(job)
        device.backlog += len(job.tokens) - job.computed
        if job.publishes:
            self._promised.update(dict.fromkeys(job.digests[match.resumable :], job))
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
            self._prompt_tokens += job.prompt_length
            self._cached_tokens += job.computed
        return True

    @staticmethod
    def _cost(device: _Device, match: Match) -> tuple[float, int]:
        prefill = device.backlog - match.resumable * PAGE_TOKENS
        load = len(device.running) + prefill / _PREFILL_TOKENS_PER_REQUEST
        return load - (_AFFINITY_REQUESTS if match.known else 0), -device.cache.pages.free

    def _release(self, job: Job) -> None:
        device = self._devices[job.device]
        self._withdraw_promises(job, job.computed, len(job.tokens))
        device.cache.detach(job)
        device.running.remove(job)
        device.free_slots.append(job.slot)
        job.device = -1
        self._constrained -= job.allowed is not None
        if self._leveller:
            self._leveller.leave(job)
        self._may_admit = True

    def _withdraw_promises(self, job: Job, start: int, end: int) -> None:
        for digest in job.digests[start // PAGE_TOKENS : end // PAGE_TOKENS]:
            if self._promised.pop(digest, None):
                self._may_admit = True

    def _grow_pages(self, device: _Device) -> None:
        """Gives a page to each request that has filled its last, preempting the youngest when there is none.

        The oldest is never preempted, and the pool holds a whole context, so some request always finishes.
        """
        pages = device.cache.pages
        for job in [job for job in device.running if job.computed == len(job.pages) * PAGE_TOKENS and job.pending]:
            while job.device >= 0 and not pages.available:
                victim = device.running[-1]
                self._release(victim)
                # The queue is next looked at after the unread step has been read, so its tokens are whole by then.
                bisect.insort(self._waiting, victim, key=_by_arrival)
                self._preemptions += 1
            if job.device >= 0:
                job.pages.append(pages.allocate())

    def _plan_device(self, device: _Device, step: Step, drafts: int) -> None:
        self._grow_pages(device)
        decodes: list[Job] = []
        prefills: list[Job] = []
        for job in device.running:
            if pending := job.pending:
                (decodes if pending == 1 else prefills).append(job)

        # Prefill is sure of a quarter of the chunk. Adding the step's number spreads a fraction of a token over steps.
        chunk = self._limits.chunk_size
        room = chunk - min(sum(job.pending for job in prefills), (chunk + self._steps % 4) // 4)
        if len(decodes) > room:
            decodes = sorted(decodes, key=operator.attrgetter("last_turn"))[:room]
        for job in decodes:
            if job.in_flight and (drafts or job.guessed):
                self._add_guesses(device, job, 0 if prefills else drafts, step)  # a prefill makes better use of room
            # Nearly every span follows an unread token and neither starts nor ends a block, so that has a short path.
            elif job.in_flight and (job.computed + 1) % WINDOW_BLOCK_TOKENS > 1 and (span := job.decode_span):
                span.start = job.computed
                step.spans.append(span)
                step.jobs.append(job)
                job.in_flight += 1
                job.computed += 1
                job.last_turn = next(self._turns)
            else:
                self._add_span(device, job, 1, step)
        if prefills and len(decodes) < chunk:
            for job, tokens in self._share_prefill(device, prefills, chunk - len(decodes)).items():
                self._add_span(device, job, tokens, step)

    def _add_guesses(self, device: _Device, job: Job, drafts: int, step: Step) -> None:
        """Adds the job's next token and up to `drafts` guesses. With no room for the first, it waits a step."""
        drafts_in_flight, start = job.guessed, job.computed
        drafts = min(drafts, job.max_length - len(job.tokens) - job.in_flight - drafts_in_flight - 1)
        if (drafts := device.cache.grow_ahead(job, drafts_in_flight + 1 + drafts) - drafts_in_flight - 1) < 0:
            return
        for depth in range(1 + drafts):
            span = Span(device.index, job.slot, start + depth, (), job.pages, job.window_blocks, sample=True)
            span.draft_depth, span.drafts_in_flight = depth, drafts_in_flight
            step.spans.append(span)
            step.jobs.append(job)
        job.in_flight, job.guessed, job.computed = job.in_flight + 1, drafts_in_flight + drafts, start + 1
        job.decode_span, job.last_turn = None, next(self._turns)

    @staticmethod
    def _share_prefill(device: _Device, prefills: list[Job], budget: int) -> dict[Job, int]:
        """Half for the oldest, so that it cannot starve, and the rest for whichever are nearest their end."""
        device.prefill_turns += 1
        oldest = prefills[0]
        shares = {oldest: min(oldest.pending, (budget + device.prefill_turns % 2) // 2)}
        budget -= shares[oldest]
        for job in sorted(prefills, key=operator.attrgetter("pending")):
            if not budget:
                break
            share = shares.get(job, 0)
            shares[job] = min(job.pending, share + budget)
            budget -= shares[job] - share
        return shares

    def _add_span(self, device: _Device, job: Job, tokens: int, step: Step) -> None:
        if not (tokens := device.cache.grow_window(job, tokens)):
            return
        if not job.announced:
            job.announced = True
            prompt, output = job.tokens[: job.prompt_length].tolist(), job.tokens[job.prompt_length :].tolist()
            step.admissions.append(
                Admission(device.index, job.slot, job.params, job.seed, prompt, output, job.pages, job.window_blocks)
            )
        start, end = job.computed, job.computed + tokens
        sample = len(job.tokens) + job.in_flight == end < job.max_length
        ids = [] if job.in_flight else job.tokens[start:end].tolist()
        span = Span(device.index, job.slot, start, ids, job.pages, job.window_blocks, sample)
        span.draft_depth = 0 if job.in_flight else None
        if end < len(job.tokens):
            span.following = job.tokens[end]
        if job.unscored:
            span.targets = job.tokens[start + 1 : min(end + 1, job.prompt_length)].tolist()
        job.decode_span = span if job.in_flight else None
        if sample:
            span.allowed = job.allowed
            job.in_flight += 1
        if start // PAGE_TOKENS < end // PAGE_TOKENS:
            self._withdraw_promises(job, start, end)
        job.computed, job.last_turn = end, next(self._turns)
        step.spans.append(span)
        step.jobs.append(job)
