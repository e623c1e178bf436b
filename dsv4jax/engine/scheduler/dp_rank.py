"""What the scheduler keeps for each DP rank."""

import bisect
import dataclasses

from dsv4jax.engine.contract import Holder, Limits, pages_for
from dsv4jax.engine.scheduler.kv_cache_manager import KVCacheManager, PrefixMatch
from dsv4jax.engine.scheduler.state import RequestState, RequestStatus, by_order


@dataclasses.dataclass(slots=True)
class Guest:
    """A request of another rank, whose prompt this rank helps to prefill."""

    slot: int
    num_copied: int = 0  # this rank's pages hold the positions before this one


class DPRank:
    """One data-parallel rank: its slots, its KV cache and its running requests. It is a device, or a tensor group."""

    def __init__(self, index: int, limits: Limits, prefix_cache: bool):
        self.index = index
        self.kv_cache = KVCacheManager(limits, prefix_cache)
        self.free_slots = list(reversed(range(limits.slots)))
        self.running: list[RequestState] = []  # by priority, and then by arrival
        self.num_with_grammar = 0
        self.guests: dict[RequestState, Guest] = {}
        self.free_guest_slots = list(range(limits.slots, limits.slots + limits.guest_slots))

    def add(self, request: RequestState, match: PrefixMatch) -> None:
        """Gives a waiting request a slot and its pages. It starts after the prefix that `match` found."""
        self.kv_cache.allocate(request, match)
        request.status = RequestStatus.RUNNING
        request.dp_rank = self.index
        request.slot = self.free_slots.pop()
        request.num_computed = match.tokens(request)
        request.announced = False
        request.has_sampled = False
        request.decode_span = None
        bisect.insort(self.running, request, key=by_order)
        self.num_with_grammar += request.has_grammar

    def remove(self, request: RequestState) -> None:
        """Takes back the request's slot, pages and window blocks. The caller sets its next status."""
        self.kv_cache.free(request)
        request.restore = []
        self.running.remove(request)
        self.free_slots.append(request.slot)
        self.num_with_grammar -= request.has_grammar

    def can_help(self, request: RequestState) -> bool:
        """Tells whether a running request is a guest here, or could become one."""
        if request in self.guests:
            return True
        if request.dp_rank == self.index or not self.free_guest_slots:
            return False
        # A guest is sent away as soon as one of the rank's own requests lacks a page, so each is left one.
        return pages_for(len(request.tokens)) + len(self.running) <= self.kv_cache.page_pool.num_available

    def add_guest(self, request: RequestState) -> None:
        """Lends a guest slot and pages to another rank's request."""
        self.kv_cache.lend_pages(request)
        self.guests[request] = Guest(self.free_guest_slots.pop())

    def remove_guest(self, request: RequestState) -> None:
        """Takes back what `add_guest` lent. The request loses nothing, since its owner has all that it has computed."""
        self.kv_cache.take_back_pages(request)
        self.free_guest_slots.append(self.guests.pop(request).slot)

    def guest_holder(self, request: RequestState) -> Holder:
        """Returns where this rank holds a guest's KV cache."""
        table = self.kv_cache.guest_tables[request]
        return Holder(self.index, self.guests[request].slot, table.pages, table.window_blocks)

    def prefill_backlog(self) -> int:
        """Returns how many tokens the running requests have yet to prefill."""
        return sum(max(len(request.tokens) - request.num_computed - 1, 0) for request in self.running)
