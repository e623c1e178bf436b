"""Decides which requests run on which DP rank, and which of their tokens go into each step."""

import dataclasses
import itertools
from collections.abc import Sequence

from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import Limits, min_window_blocks, pages_for
from dsv4jax.engine.request import Stats
from dsv4jax.engine.scheduler.admission import AdmissionOrder, AdmissionQueue
from dsv4jax.engine.scheduler.batch import BatchBuilder, DraftBudget, Runnable, Step
from dsv4jax.engine.scheduler.context_parallel import PromptSplitter
from dsv4jax.engine.scheduler.dp_rank import DPRank
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.host_cache import HostCache
from dsv4jax.engine.scheduler.offload import Export, Offloader
from dsv4jax.engine.scheduler.state import RequestState, RequestStatus
from dsv4jax.engine.scheduler.step_size import PrefillDelay, StepSizer

# The host computes the masks after draft tokens one by one during the forward pass, at about 0.3 ms each.
# More than this many in a step would keep the devices waiting.
_MAX_DRAFT_MASKS = 32


class Scheduler:
    """Plans steps, and takes in what they sampled. One thread uses it.

    The caller launches each step that `plan` returns before it calls anything else. At most one earlier step may be
    unread when it calls `plan`, and it reads that one before it calls `plan` again.

    Args:
        limits: The sizes of the runner's pools and steps.
        prefix_cache: Whether requests reuse each other's prefixes.
        draft_length: Chooses how many draft tokens a step checks. Without it, a step checks none.
        admission_order: A hook that may depart from the order of arrival.
        prefill_delay: Bounds how long prefill may delay a running request's next token.
        host_cache: Takes the blocks that the ranks evict.
    """

    def __init__(
        self,
        limits: Limits,
        *,
        prefix_cache: bool = True,
        draft_length: DraftLength | None = None,
        admission_order: AdmissionOrder | None = None,
        prefill_delay: PrefillDelay | None = None,
        host_cache: HostCache | None = None,
    ):
        _check_limits(limits)
        self._limits = limits
        self._draft_length = draft_length
        self._ranks = [DPRank(index, limits, prefix_cache) for index in range(limits.dp_size)]
        self._host_cache = host_cache
        self._offloader = Offloader(self._ranks, host_cache)
        self._queue = AdmissionQueue(self._ranks, prefix_cache, admission_order, self._offloader)
        self._builders = [BatchBuilder(rank, limits, self._queue.on_computed) for rank in self._ranks]
        self._sizer = StepSizer(limits, prefill_delay)
        self._splitter = PromptSplitter(self._ranks, limits) if limits.context_parallel_buckets else None
        self._arrivals = itertools.count()
        self._steps = 0
        self._preemptions = 0
        self._generated_tokens = 0
        self._draft_tokens = 0
        self._accepted_tokens = 0

    def add(self, request: RequestState) -> None:
        """Queues a new request."""
        request.order = (request.params.priority, next(self._arrivals))
        self._queue.add(request)

    def remove(self, request: RequestState) -> None:
        """Frees all that a finished or cancelled request holds, even while a step that includes it runs."""
        if request.status is RequestStatus.RUNNING:
            self._release(request)
        else:
            self._queue.remove(request)
        request.status = RequestStatus.FINISHED

    def preempt(self, request: RequestState) -> None:
        """Sends a request back to the queue, if it is running. It later recomputes what the prefix cache has lost."""
        if request.status is RequestStatus.RUNNING:
            self._release(request)
            # The queue is next looked at after the unread step has been read, so the tokens are whole by then.
            self._queue.add(request)
            self._preemptions += 1

    def plan(self) -> Step:
        """Returns the next step. It has no spans while all wait for a step to be read, a mask or a restore."""
        admitted = self._queue.admit()
        drafts = self._choose_drafts()
        for rank in self._ranks:
            self._grow_pages(rank)
        runnable = [builder.runnable(self._steps) for builder in self._builders]
        prefills = [request for _, requests in runnable for request in requests]

        # A prefill makes better use of the room than draft tokens do: on its own rank, or on all if it can be split.
        if self._splitter and any(request.num_schedulable > WINDOW_BLOCK_TOKENS for request in prefills):
            drafts = DraftBudget()
        step = Step()
        for builder, requests in zip(self._builders, runnable, strict=True):
            builder.add_decodes(step, requests.decodes, DraftBudget() if requests.prefills else drafts)
        if prefills:
            self._add_prefills(step, runnable)
        for builder in self._builders:
            builder.advance()
        step.reads = self._offloader.take_reads()
        step.restoring = [request for request in admitted if request.restore]
        self._steps += bool(step.spans)
        return step

    def finish_restore(self, request: RequestState) -> None:
        """Lets a request run, once all writes of its `restore` have been launched."""
        self._offloader.finish_restore(request)
        self._queue.on_computed(request, 0, request.num_computed)

    def export(self, request: RequestState) -> Export:
        """Returns the blocks of a prompt that has just been computed, and the reads that bring them to the host."""
        return self._offloader.export(request)

    def record_token(self, request: RequestState, token: int) -> None:
        """Takes the token that a step sampled for the request, which may have been preempted since."""
        request.tokens.append(token)
        request.tokens_in_flight -= 1
        self._generated_tokens += 1

    def record_draft(self, request: RequestState, depth: int, *, reached: bool, next_token: int | None) -> None:
        """Takes the check of one draft token.

        Args:
            request: Whose draft token it was.
            depth: Which of the step's draft tokens it was. The first has depth 1.
            reached: Whether those before it were accepted, so that it says something about the drafter.
            next_token: The token sampled after it if it was accepted, and otherwise None.
        """
        request.drafts_in_flight -= 1
        self._draft_tokens += 1
        if reached and self._draft_length is not None:
            self._draft_length.record(depth, next_token is not None)
        if next_token is not None:
            request.tokens.append(next_token)
            request.num_computed += 1
            self._generated_tokens += 1
            self._accepted_tokens += 1

    def drop_prefix_cache(self) -> None:
        """Makes sure that no request admitted from now on reuses anything computed so far."""
        for rank in self._ranks:
            rank.kv_cache.drop_prefix_cache()
        if self._host_cache is not None:
            self._host_cache.clear()
        self._queue.on_prefix_cache_dropped()

    def mostly_constrained(self) -> bool:
        """Tells whether at least half of the running requests follow a grammar."""
        return 2 * sum(rank.num_with_grammar for rank in self._ranks) >= self._num_running()

    def stats(self) -> Stats:
        """Returns the state of the queue and the pages, and the totals so far."""
        stats = Stats(
            running=self._num_running(),
            waiting=len(self._queue.waiting),
            pages=self._limits.pages * self._limits.dp_size,
            pages_held=sum(rank.kv_cache.page_pool.num_held for rank in self._ranks),
            pages_cached=sum(rank.kv_cache.page_pool.num_cached for rank in self._ranks),
            steps_total=self._steps,
            prompt_tokens_total=self._queue.prompt_tokens_total,
            cached_tokens_total=self._queue.cached_tokens_total,
            generated_tokens_total=self._generated_tokens,
            preemptions_total=self._preemptions,
            draft_tokens_total=self._draft_tokens,
            accepted_tokens_total=self._accepted_tokens,
        )
        if self._host_cache is None:
            return stats
        return dataclasses.replace(
            stats,
            host_cache_bytes=self._host_cache.capacity_bytes,
            host_cache_used_bytes=self._host_cache.used_bytes,
            spilled_pages_total=self._host_cache.spilled["pages"],
            restored_pages_total=self._offloader.restored_pages,
            dropped_pages_total=self._host_cache.dropped["pages"],
        )

    def _num_running(self) -> int:
        return sum(len(rank.running) for rank in self._ranks)

    def _add_prefills(self, step: Step, runnable: Sequence[Runnable]) -> None:
        """Gives each rank's room to its own prompts first, and what is left of it to slices of the other ranks'."""
        size = self._choose_size(runnable)
        shares: dict[RequestState, int] = {}
        rooms = []
        for builder, (decodes, prefills) in zip(self._builders, runnable, strict=True):
            own_shares, room = builder.reserve_prefills(prefills, size - len(decodes))
            shares |= own_shares
            rooms.append(room)
        if self._splitter is None:
            for request, share in shares.items():
                self._builders[request.dp_rank].add_span(step, request, share)
            return

        for request in sorted(shares, key=lambda request: (request.params.priority, request.num_schedulable)):
            slices = self._splitter.deal(request, shares[request], rooms)
            tokens = min(shares[request] + sum(tokens for _, tokens in slices), request.num_schedulable)
            self._builders[request.dp_rank].add_span(step, request, tokens)
            if slices:
                step.spans += self._splitter.cut(request, step.spans.pop(), slices)
                step.requests += [request] * len(slices)
        if self._splitter.end_step():
            self._queue.on_pages_freed()

    def _choose_size(self, runnable: Sequence[Runnable]) -> int:
        prefills = [requests.prefills for requests in runnable]
        if self._splitter is None:
            prefill_tokens = max(sum(request.num_schedulable for request in requests) for requests in prefills)
        else:
            prefill_tokens = self._splitter.busiest_share(prefills)
        return self._sizer.choose(
            prefill_tokens=prefill_tokens,
            # This also counts those that sit the step out, as for a grammar's mask. They have to wait for it too.
            decodes=max(len(rank.running) - len(own) for rank, own in zip(self._ranks, prefills, strict=True)),
            context=max(request.num_computed for requests in prefills for request in requests),
        )

    def _choose_drafts(self) -> DraftBudget:
        """Chooses one draft length for all ranks, since every rank waits for the busiest."""
        busiest = max(len(rank.running) for rank in self._ranks)
        if self._draft_length is None or not busiest:
            return DraftBudget()
        most_that_fit = min(self._limits.rows, self._limits.chunk_size) // busiest - 1
        drafts = self._draft_length.choose(busiest, max(most_that_fit, 0))
        num_with_grammar = sum(rank.num_with_grammar for rank in self._ranks)
        return DraftBudget(plain=drafts, with_grammar=min(drafts, _MAX_DRAFT_MASKS // max(num_with_grammar, 1)))

    def _grow_pages(self, rank: DPRank) -> None:
        """Gives a page to each request that has filled its last one.

        If there is none, a guest is sent away, or else the last request in order is preempted. The first in order is
        never preempted, and the pool holds a whole context, so some request always finishes.
        """
        at_page_end = [request for request in rank.running if request.num_computed % PAGE_TOKENS == 0]
        for request in at_page_end:
            if not request.num_schedulable:
                continue
            while request.status is RequestStatus.RUNNING and not rank.kv_cache.grow_pages(request, 1):
                if rank.guests:
                    rank.remove_guest(next(reversed(rank.guests)))
                    self._queue.on_pages_freed()
                else:
                    self.preempt(rank.running[-1])

    def _release(self, request: RequestState) -> None:
        self._queue.on_release(request)
        self._ranks[request.dp_rank].remove(request)
        for rank in self._ranks:
            if request in rank.guests:
                rank.remove_guest(request)


def _check_limits(limits: Limits) -> None:
    for field in dataclasses.fields(limits):
        value = getattr(limits, field.name)
        if field.default is dataclasses.MISSING and value < 1:
            raise ValueError(f"{field.name} must be at least 1, got {value}")
    pages = pages_for(limits.max_context)
    if limits.pages < pages:
        raise ValueError(f"a context of {limits.max_context} tokens needs {pages} pages a DP rank, got {limits.pages}")
    blocks = min_window_blocks(limits.slots, limits.chunk_size, limits.window)
    if limits.window_blocks < blocks:
        raise ValueError(
            f"{limits.slots} slots, chunks of {limits.chunk_size} tokens and a window of {limits.window} need "
            f"{blocks} window blocks a DP rank, got {limits.window_blocks}"
        )
