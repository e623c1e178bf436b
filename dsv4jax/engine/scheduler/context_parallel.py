"""Context-parallel prefill: ranks with room to spare in a step compute slices of another rank's prompt.

The rank that a request runs on is its owner, and on the others it is a guest. The owner computes the last slice of each
chunk. It therefore samples, and it ends up with all that a request needs to decode.
"""

import dataclasses
from collections.abc import Sequence

from dsv4jax.config.units import WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.contract import Copy, Holder, Limits, Span, Transfers
from dsv4jax.engine.scheduler.batch import Room
from dsv4jax.engine.scheduler.dp_rank import DPRank
from dsv4jax.engine.scheduler.state import RequestState

# A guest first needs a copy of the request's earlier pages. That pays if they are at most this many times the rest.
_MAX_COPIED_PER_COMPUTED = 128

type Slices = list[tuple[DPRank, int]]  # the helping ranks in the order of their slices, each with its tokens


class PromptSplitter:
    """Deals slices of prompts to the ranks, and lists what must be copied between them.

    In each step, `deal` and `cut` are called in turn for each prompt, and then `end_step`.
    """

    def __init__(self, ranks: Sequence[DPRank], limits: Limits):
        self._ranks = ranks
        self._limits = limits
        self._num_slices = 0  # in this step

    def busiest_share(self, prefills: Sequence[Sequence[RequestState]]) -> int:
        """Estimates how many tokens the busiest rank has yet to prefill, given each rank's own prompts."""
        total = sum(request.num_schedulable for requests in prefills for request in requests)
        even_share = _round_up_to_blocks(cdiv(total, len(self._ranks)))
        if even_share >= self._limits.chunk_size:
            return even_share
        return max(even_share, *(sum(map(self._owners_share, requests)) for requests in prefills))

    def deal(self, request: RequestState, share: int, rooms: Sequence[Room]) -> Slices:
        """Finds ranks for the tokens that the owner's share of the step leaves over, and takes the room on them.

        Args:
            request: A request that is prefilling.
            share: How many of its tokens its owner has room for.
            rooms: What each rank has left of the step.
        """
        if request.num_computed % WINDOW_BLOCK_TOKENS or not self._is_worth_splitting(request):
            return []
        remaining = request.num_schedulable
        wanted = min(
            cdiv(remaining - share, WINDOW_BLOCK_TOKENS),
            (remaining - 1) // WINDOW_BLOCK_TOKENS,  # the owner needs a slice
            self._ranks[request.dp_rank].kv_cache.window_pool.num_available,  # and a window block for each of theirs
        )
        slices: Slices = []
        start = request.num_computed
        # Those that have the earlier pages come first, and then those with the most room.
        for rank in sorted(self._ranks, key=lambda rank: (request not in rank.guests, -rooms[rank.index].tokens)):
            if not wanted or self._num_slices + len(slices) + 2 > self._limits.max_slices:
                break
            room = rooms[rank.index]
            blocks = min(
                wanted,
                room.fit(request, room.tokens) // WINDOW_BLOCK_TOKENS,
                rank.kv_cache.window_pool.num_available - len(rank.kv_cache.window_before(start)),
            )
            if blocks <= 0 or not rank.can_help(request):
                continue
            tokens = blocks * WINDOW_BLOCK_TOKENS
            if request not in rank.guests:
                rank.add_guest(request)
            rank.kv_cache.lend_window(request, start, start + tokens)
            room.take(request, tokens)
            slices.append((rank, tokens))
            start += tokens
            wanted -= blocks
        if slices:
            self._num_slices += len(slices) + 1
        return slices

    def cut(self, request: RequestState, chunk: Span, slices: Slices) -> list[Span]:
        """Returns the spans of a chunk in order: those of `slices`, and then the owner's, with the transfers."""
        owner = Holder(chunk.dp_rank, chunk.slot, chunk.pages, chunk.window_blocks)
        spans = []
        holders = []
        offset = 0
        for rank, tokens in slices:
            guest = rank.guest_holder(request)
            end = offset + tokens
            span = Span(
                dp_rank=guest.dp_rank,
                slot=guest.slot,
                start=chunk.start + offset,
                tokens=chunk.tokens[offset:end],
                pages=guest.pages,
                window_blocks=guest.window_blocks,
                sample=False,
                targets=chunk.targets[offset:end],
                following=chunk.tokens[end],
                may_skip=chunk.may_skip,
                owner=owner,
            )
            spans.append(span)
            holders.append(guest)
            offset = end
        last = dataclasses.replace(
            chunk, start=chunk.start + offset, tokens=chunk.tokens[offset:], targets=chunk.targets[offset:]
        )
        spans.append(last)
        holders.append(owner)

        last.transfers = Transfers()
        self._copy_pages(request, spans, holders=holders, transfers=last.transfers)
        self._copy_window_blocks(request, spans, holders=holders, transfers=last.transfers)
        return spans

    def end_step(self) -> bool:
        """Takes back the guests' window blocks, and the pages of those that are prefilled. Tells if there were any."""
        self._num_slices = 0
        freed_pages = False
        for rank in self._ranks:
            for request in list(rank.guests):
                rank.kv_cache.take_back_window(request)
                if len(request.tokens) - request.num_computed <= WINDOW_BLOCK_TOKENS:
                    rank.remove_guest(request)
                    freed_pages = True
        return freed_pages

    def _is_worth_splitting(self, request: RequestState) -> bool:
        remaining = request.num_schedulable
        if remaining <= WINDOW_BLOCK_TOKENS:
            return False
        has_guests = any(request in rank.guests for rank in self._ranks)
        return has_guests or request.num_computed <= _MAX_COPIED_PER_COMPUTED * remaining

    def _owners_share(self, request: RequestState) -> int:
        """Returns how many tokens would stay with the owner, if every rank that can help took as many."""
        helping = sum(rank.can_help(request) for rank in self._ranks) if self._is_worth_splitting(request) else 0
        if not helping:
            return request.num_schedulable
        return _round_up_to_blocks(cdiv(request.num_schedulable, 1 + helping))

    def _copy_pages(
        self, request: RequestState, spans: Sequence[Span], *, holders: Sequence[Holder], transfers: Transfers
    ) -> None:
        """Brings every rank that holds the request up to the chunk's end, whether it has a slice this time or not."""
        owner = holders[-1]
        start = spans[0].start
        end = (spans[-1].start + spans[-1].length) // WINDOW_BLOCK_TOKENS * WINDOW_BLOCK_TOKENS
        everyone = [owner]
        behind: dict[int, list[Holder]] = {}
        for rank in self._ranks:
            if guest := rank.guests.get(request):
                everyone.append(rank.guest_holder(request))
                if guest.num_copied < start:
                    behind.setdefault(guest.num_copied, []).append(everyone[-1])
                guest.num_copied = end
        for num_copied, targets in behind.items():
            transfers.pages_before.append(Copy(num_copied, start, source=owner, targets=targets))
        for span, source in zip(spans, holders, strict=True):
            targets = [holder for holder in everyone if holder.dp_rank != source.dp_rank]
            copy = Copy(span.start, min(span.start + span.length, end), source=source, targets=targets)
            if copy.start < copy.end:
                transfers.pages_during.append(copy)

    def _copy_window_blocks(
        self, request: RequestState, spans: Sequence[Span], *, holders: Sequence[Holder], transfers: Transfers
    ) -> None:
        """Gives each slice the window before it, and the owner the blocks that it would keep had it computed them."""
        owner = holders[-1]
        kv_cache = self._ranks[owner.dp_rank].kv_cache
        computed_by = {
            block: holder
            for span, holder in zip(spans[:-1], holders, strict=False)
            for block in range(span.start // WINDOW_BLOCK_TOKENS, (span.start + span.length) // WINDOW_BLOCK_TOKENS)
        }

        def copy(block: int, target: Holder) -> Copy:
            start = block * WINDOW_BLOCK_TOKENS
            return Copy(start, start + WINDOW_BLOCK_TOKENS, source=computed_by.get(block, owner), targets=[target])

        for span, holder in zip(spans, holders, strict=True):
            for block in kv_cache.window_before(span.start):
                if block in computed_by or holder is not owner:
                    transfers.window_during.append(copy(block, holder))
        kept = kv_cache.window_blocks_to_keep(request, spans[0].start)
        transfers.window_after += [copy(block, owner) for block in sorted(kept & computed_by.keys())]


def _round_up_to_blocks(tokens: int) -> int:
    return cdiv(tokens, WINDOW_BLOCK_TOKENS) * WINDOW_BLOCK_TOKENS
