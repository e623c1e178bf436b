"""The queue of waiting requests: which of them start to run, and on which DP rank."""

import bisect
import time
from collections.abc import Sequence
from typing import Protocol

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.scheduler.dp_rank import DPRank
from dsv4jax.engine.scheduler.kv_cache_manager import PrefixMatch, is_tail, max_reusable_pages
from dsv4jax.engine.scheduler.offload import Offloader
from dsv4jax.engine.scheduler.state import RequestState, RequestStatus, by_order

_MAX_OVERTAKES = 64  # then a request that does not fit holds up the queue until it does
_MAX_PASSED_OVER = 16  # requests that do not fit, in one look at the queue
# A rank's load is counted in running requests.
_PREFILL_TOKENS_PER_REQUEST = 1024
_PREFIX_HIT_REQUESTS = 4  # how much more load any prefix hit is worth, beside the prefill that it saves
_RESTORED_PER_PREFILLED = 16  # this many restored tokens count as much as one that is prefilled


class AdmissionOrder(Protocol):
    """A hook that chooses the next request to admit when more are waiting than there are free slots."""

    def pick(self, waiting: Sequence[RequestState]) -> int:
        """Returns an index into `waiting`, which is sorted by arrival and holds only the most urgent priority."""
        ...

    def on_admit(self, request: RequestState) -> None:
        """Learns that a request has started to run, whether `pick` chose it or not."""
        ...

    def on_release(self, request: RequestState) -> None:
        """Learns that a running request has finished or been preempted."""
        ...


class AdmissionQueue:
    """Holds the waiting requests, by priority and then by arrival, and admits them to the ranks.

    Args:
        ranks: Where requests can run.
        prefix_cache: Whether requests reuse each other's prefixes.
        order: A hook that may depart from the order of arrival.
        offloader: Finds the blocks of a prefix beyond a rank's own.
    """

    def __init__(self, ranks: Sequence[DPRank], prefix_cache: bool, order: AdmissionOrder | None, offloader: Offloader):
        self.waiting: list[RequestState] = []
        self.prompt_tokens_total = 0
        self.cached_tokens_total = 0
        self._ranks = ranks
        self._prefix_cache = prefix_cache
        self._order = order
        self._offloader = offloader
        # The digests of the pages that running prefills have yet to reach or to restore, and whose they are.
        self._inflight_prefixes: dict[bytes, RequestState] = {}
        self._changed = False  # since the last look at the queue
        self._prefill_backlogs: list[int] = []  # of each rank; kept up only during `admit`
        self._admitted: list[RequestState] = []  # likewise

    def add(self, request: RequestState) -> None:
        """Queues a new or a preempted request."""
        request.status = RequestStatus.WAITING
        bisect.insort(self.waiting, request, key=by_order)
        self._changed = True

    def remove(self, request: RequestState) -> None:
        """Takes a cancelled request out of the queue."""
        del self.waiting[bisect.bisect_left(self.waiting, request.order, key=by_order)]
        self._changed = True

    def admit(self) -> list[RequestState]:
        """Starts as many waiting requests as there is room for, and returns them."""
        if not self._changed:
            return []
        self._changed = False
        if not (self.waiting and self._num_free_slots()):
            return []
        self._prefill_backlogs = [rank.prefill_backlog() for rank in self._ranks]
        if self._order is not None:
            self._admit_by_hook(self._order)
        self._admit_in_order()
        admitted = self._admitted
        self._admitted = []
        return admitted

    def on_computed(self, request: RequestState, start: int, end: int) -> None:
        """Learns that nobody need wait any more for the request to compute the positions from `start` to `end`."""
        for digest in request.page_digests[start // PAGE_TOKENS : end // PAGE_TOKENS]:
            if self._inflight_prefixes.pop(digest, None):
                self._changed = True

    def on_release(self, request: RequestState) -> None:
        """Learns that a running request gives up its slot, and so will compute no more of its prompt."""
        self.on_computed(request, 0 if request.restore else request.num_computed, len(request.tokens))
        if self._order is not None:
            self._order.on_release(request)
        self._changed = True

    def on_pages_freed(self) -> None:
        """Learns that a rank has pages again which it had lent to another rank's request."""
        self._changed = True

    def on_prefix_cache_dropped(self) -> None:
        """Learns that the running prefills will not reach the prefix cache."""
        self._inflight_prefixes.clear()
        self._changed = True

    def _num_free_slots(self) -> int:
        return sum(len(rank.free_slots) for rank in self._ranks)

    def _admit_by_hook(self, order: AdmissionOrder) -> None:
        while True:
            priority = self.waiting[0].params.priority
            num_urgent = bisect.bisect_right(self.waiting, priority, key=lambda request: request.params.priority)
            if not 0 < self._num_free_slots() < num_urgent:
                return
            index = order.pick(self.waiting[:num_urgent])
            request = self.waiting[index]
            if self._waits_for_prefix(request) or not self._try_admit(request):
                return
            for older in self.waiting[:index]:
                older.times_overtaken += 1
            del self.waiting[index]

    def _admit_in_order(self) -> None:
        free_slots = self._num_free_slots()
        still_waiting: list[RequestState] = []
        passed_over: list[RequestState] = []
        num_seen = 0
        for request in self.waiting:
            if not free_slots or not _may_overtake(request, passed_over):
                break
            num_seen += 1
            if self._waits_for_prefix(request):
                still_waiting.append(request)
            elif self._try_admit(request):
                free_slots -= 1
                for older in passed_over:
                    older.times_overtaken += 1
            else:
                still_waiting.append(request)
                passed_over.append(request)
        self.waiting[:num_seen] = still_waiting

    def _waits_for_prefix(self, request: RequestState) -> bool:
        """Lets a request wait, once, for a prefill of the same prefix, as when one prompt is sampled many times."""
        if request.awaited_prefix is None and self._inflight_prefixes:
            self._find_prefix_to_await(request)
        if request.awaited_prefix not in self._inflight_prefixes:
            request.status = RequestStatus.WAITING
        return request.status is RequestStatus.WAITING_FOR_PREFIX

    def _find_prefix_to_await(self, request: RequestState) -> None:
        for page in reversed(range(max_reusable_pages(request))):
            leader = self._inflight_prefixes.get(request.page_digests[page])
            if leader is None:
                continue
            # A much longer or less urgent prompt may itself be kept waiting for longer than this one would take.
            if len(leader.tokens) <= 2 * len(request.tokens) and leader.params.priority <= request.params.priority:
                request.status = RequestStatus.WAITING_FOR_PREFIX
                request.awaited_prefix = request.page_digests[page]
                self._ranks[leader.dp_rank].kv_cache.mark_branch_point(leader, page + 1)
                return

    def _try_admit(self, request: RequestState) -> bool:
        """Starts the request on the best rank that has room for it, and tells whether there was one."""
        if self._prefix_cache:
            request.hash_pages()
        choice = self._choose_rank(request)
        if choice is None:
            return False
        rank, match = choice
        self._offloader.admit(request, rank, match)
        self._admitted.append(request)
        self._prefill_backlogs[rank.index] += len(request.tokens) - request.num_computed
        self._inflight_prefixes.update(dict.fromkeys(request.page_digests[match.resumable_pages :], request))
        restored = (move.key for move in request.restore if move.host.pool == "pages" and not is_tail(move.key))
        self._inflight_prefixes.update(dict.fromkeys(restored, request))
        if self._order is not None:
            self._order.on_admit(request)
        if request.queue_s is None:
            request.queue_s = time.monotonic() - request.submitted_s
            request.cached_tokens = request.num_computed
            self.prompt_tokens_total += request.prompt_length
            self.cached_tokens_total += request.cached_tokens
        return True

    def _choose_rank(self, request: RequestState) -> tuple[DPRank, PrefixMatch] | None:
        options = []
        anywhere = self._offloader.match_prefix(request)
        for rank in self._ranks:
            if not rank.free_slots:
                continue
            kv_cache = rank.kv_cache
            match = anywhere or kv_cache.match_prefix(request)
            # The margin lets the others decode for a while before this request would be preempted again.
            margin = len(rank.running) // 4
            pages_fit = kv_cache.pages_needed(request, match) + margin <= kv_cache.page_pool.num_available
            if pages_fit and kv_cache.window_fits(request, match):
                options.append((rank, match))
        return min(options, key=lambda option: self._cost(request, *option), default=None)

    def _cost(self, request: RequestState, rank: DPRank, match: PrefixMatch) -> tuple[float, int]:
        """Returns the rank's load as a request with this match sees it. Free pages break a tie."""
        prefill_tokens = self._prefill_backlogs[rank.index] - match.resumable_pages * PAGE_TOKENS
        prefill_tokens += rank.kv_cache.pages_missing(request, match) * PAGE_TOKENS // _RESTORED_PER_PREFILLED
        load = len(rank.running) + prefill_tokens / _PREFILL_TOKENS_PER_REQUEST
        if match.known_pages and request.page_digests[0] in rank.kv_cache.page_pool:
            load -= _PREFIX_HIT_REQUESTS
        return load, -rank.kv_cache.page_pool.num_free


def _may_overtake(request: RequestState, passed_over: Sequence[RequestState]) -> bool:
    """Tells whether the request may start ahead of those before it in the queue that do not fit."""
    if len(passed_over) == _MAX_PASSED_OVER:
        return False
    return all(
        older.times_overtaken < _MAX_OVERTAKES and older.params.priority == request.params.priority
        for older in passed_over
    )
