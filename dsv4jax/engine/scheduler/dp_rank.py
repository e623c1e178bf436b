"""What the scheduler keeps for each DP rank."""

import bisect

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.contract import Limits
from dsv4jax.engine.scheduler.kv_cache_manager import KVCacheManager, PrefixMatch
from dsv4jax.engine.scheduler.state import RequestState, RequestStatus, by_order


class DPRank:
    """One data-parallel rank: its slots, its KV cache and its running requests. It is a device, or a tensor group."""

    def __init__(self, index: int, limits: Limits, prefix_cache: bool):
        self.index = index
        self.kv_cache = KVCacheManager(limits, prefix_cache)
        self.free_slots = list(reversed(range(limits.slots)))
        self.running: list[RequestState] = []  # by priority, and then by arrival
        self.num_with_grammar = 0

    def add(self, request: RequestState, match: PrefixMatch) -> None:
        """Gives a waiting request a slot and its pages. It starts after the prefix that `match` found."""
        self.kv_cache.allocate(request, match)
        request.status = RequestStatus.RUNNING
        request.dp_rank = self.index
        request.slot = self.free_slots.pop()
        request.num_computed = match.resumable_pages * PAGE_TOKENS
        request.announced = False
        request.has_sampled = False
        request.decode_span = None
        bisect.insort(self.running, request, key=by_order)
        self.num_with_grammar += request.has_grammar

    def remove(self, request: RequestState) -> None:
        """Takes back the request's slot, pages and window blocks. The caller sets its next status."""
        self.kv_cache.free(request)
        self.running.remove(request)
        self.free_slots.append(request.slot)
        self.num_with_grammar -= request.has_grammar

    def prefill_backlog(self) -> int:
        """Returns how many tokens the running requests have yet to prefill."""
        return sum(max(len(request.tokens) - request.num_computed - 1, 0) for request in self.running)
