"""Carries out the scheduler's moves between the devices and host memory, beside the steps.

The stepping thread only launches programs: one gathers blocks into new arrays, and another scatters them. Other threads
do the slow part, which is to bring those arrays across the bus.
"""

import collections
import concurrent.futures
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.contract import (
    BLOCKS_PER_LAUNCH,
    MAX_STAGED,
    MAX_UNFETCHED,
    CacheIO,
    Holder,
    HostBlock,
    Move,
    Pool,
    Span,
    pages_for,
)
from dsv4jax.engine.frontend.thread_pool import ThreadPool
from dsv4jax.engine.request import CachedPrefix
from dsv4jax.engine.scheduler.offload import Export
from dsv4jax.engine.scheduler.state import RequestState

_IDLE_WAIT_S = 0.002
_KEPT_FOR_STEPS = 8  # of the `MAX_UNFETCHED` launches, for reads that cannot wait

# Some request waits for every task of the second pool, so those do not queue behind spills.
_spill_threads = ThreadPool(8, "dsv4jax-spill")
_restore_threads = ThreadPool(4, "dsv4jax-restore")


@dataclasses.dataclass(slots=True)
class _Write:
    """As much of a request's restore as one launch writes."""

    request: RequestState
    restore: list[Move]  # the whole of it
    pool: Pool
    moves: Sequence[Move]
    is_last: bool = False

    @property
    def is_wanted(self) -> bool:
        """Whether the request still holds the blocks. It does not once it has been cancelled or preempted."""
        return self.request.restore is self.restore


class CacheMover:
    """Reads and writes blocks through a runner's `CacheIO`, in bounded device memory. One thread uses it.

    A long prompt evicts all its pages at once, but overwrites them a chunk at a time. So a page's read waits in a
    backlog until the bus has room for it, or until a step is about to write there.
    """

    def __init__(self, io: CacheIO):
        self._io = io
        self._backlog: dict[int, dict[int, Move]] = collections.defaultdict(dict)  # by DP rank and then by page
        self._unfetched: collections.deque[Future[None]] = collections.deque()  # one for each launch of a read
        self._queued: collections.deque[_Write] = collections.deque()
        self._staged: collections.deque[tuple[_Write, Future[Any]]] = collections.deque()
        # What the latest restores were written from. Freeing it takes milliseconds, so the next step goes first.
        self._spent: list[object] = []

    @property
    def busy(self) -> bool:
        """Whether `advance` has more to do."""
        return bool(self._staged or self._queued or self._spent) or any(self._backlog.values())

    def read(self, moves: Sequence[Move]) -> None:
        """Copies these blocks to the host, as they are now. Every later step must first be shown to `clear_way`."""
        for pool in ("slots", "window_blocks"):
            self._launch_reads(pool, [move for move in moves if move.host.pool == pool])
        for move in moves:
            if move.host.pool == "pages":
                if earlier := self._backlog[move.dp_rank].get(move.block):
                    self._launch_reads("pages", [earlier])
                self._backlog[move.dp_rank][move.block] = move

    def clear_way(self, spans: Sequence[Span]) -> None:
        """Launches the reads of the pages that these spans write to, and then as many others as there is room for."""
        if any(self._backlog.values()):
            written = dict.fromkeys(_written_pages(spans))
            self._launch_reads("pages", [move for rank, page in written if (move := self._backlog[rank].get(page))])
            self._read_more()

    def export(self, export: Export, exported: Future[CachedPrefix], identity: Mapping[str, str] | None) -> None:
        """Launches an export's reads, and resolves a running future once its blocks are on the host."""
        self.read(export.reads)
        wanted = set(export.blocks.values())
        waiting = [move for pages in self._backlog.values() for move in pages.values() if move.host in wanted]
        self._launch_reads("pages", waiting)
        _restore_threads.submit(self._export, export, list(self._unfetched), exported, identity)

    def restore(self, request: RequestState) -> None:
        """Queues the writes of the request's `restore`."""
        for pool, per_launch in BLOCKS_PER_LAUNCH.items():
            for moves in itertools.batched((move for move in request.restore if move.host.pool == pool), per_launch):
                self._queued.append(_Write(request, request.restore, pool=pool, moves=moves))
        self._queued[-1].is_last = True

    def advance(self) -> list[RequestState]:
        """Launches the writes whose data has reached the devices, and returns the requests that now have it all."""
        self._spent.clear()
        restored = []
        while self._staged and self._staged[0][1].done():
            write, staged = self._staged.popleft()
            if write.is_wanted:
                self._io.write(write.pool, staged.result())
                if write.is_last:
                    restored.append(write.request)
                    self._spent += [write.restore, write.request.prefix]
        self._read_more()
        return restored

    def wait(self) -> None:
        """Rests until `advance` can do more, but only so long that new requests are soon noticed."""
        next_done = [self._staged[0][1]] if self._staged else list(itertools.islice(self._unfetched, 1))
        concurrent.futures.wait(next_done, _IDLE_WAIT_S)

    def wait_for_reads(self) -> None:
        """Returns once every block that `read` has had is on the host."""
        self._launch_reads("pages", [move for pages in self._backlog.values() for move in pages.values()])
        while self._unfetched:
            self._unfetched.popleft().result()

    def _read_more(self) -> None:
        self._stage_more()
        while any(self._backlog.values()) and self._num_unfetched() < MAX_UNFETCHED - _KEPT_FOR_STEPS:
            oldest = (itertools.islice(pages.values(), BLOCKS_PER_LAUNCH["pages"]) for pages in self._backlog.values())
            self._launch_reads("pages", list(itertools.chain.from_iterable(oldest)))
            self._stage_more()

    def _num_unfetched(self) -> int:
        while self._unfetched and self._unfetched[0].done():
            self._unfetched.popleft().result()
        return len(self._unfetched)

    def _launch_reads(self, pool: Pool, moves: Sequence[Move]) -> None:
        """Sets these blocks aside on their devices. It waits for the bus if too many are there already."""
        by_rank: dict[int, list[Move]] = collections.defaultdict(list)
        for move in moves:
            by_rank[move.dp_rank].append(move)
            if pool == "pages":
                del self._backlog[move.dp_rank][move.block]
        per_launch = BLOCKS_PER_LAUNCH[pool]
        for first in range(0, max(map(len, by_rank.values()), default=0), per_launch):
            launched = [move for own in by_rank.values() for move in own[first : first + per_launch]]
            if self._num_unfetched() == MAX_UNFETCHED:
                self._unfetched.popleft().result()
            for move, on_device in zip(launched, self._io.read(pool, launched), strict=True):
                move.host.words = on_device
            self._unfetched.append(_spill_threads.submit(self._fetch, [move.host for move in launched]))

    def _stage_more(self) -> None:
        while self._queued and len(self._staged) < MAX_STAGED and not self._awaits_a_read(self._queued[0]):
            write = self._queued.popleft()
            if write.is_wanted:
                self._staged.append((write, _restore_threads.submit(self._stage, write)))

    def _awaits_a_read(self, write: _Write) -> bool:
        """Tells whether the backlog still has a page that the write needs, or one that it would overwrite."""
        return write.pool == "pages" and any(
            move.host.words is None or move.block in self._backlog[move.dp_rank] for move in write.moves
        )

    # The methods below run on the other threads. If two of them fetch one block, they store equal arrays.

    def _fetch(self, blocks: Sequence[HostBlock]) -> None:
        for block, words in zip(blocks, self._io.fetch([block.words for block in blocks]), strict=True):
            block.words = words

    def _stage(self, write: _Write) -> Any:
        self._fetch([move.host for move in write.moves])
        return self._io.stage(write.pool, write.moves)

    def _export(
        self,
        export: Export,
        fetches: Sequence[Future[None]],
        exported: Future[CachedPrefix],
        identity: Mapping[str, str] | None,
    ) -> None:
        try:
            for fetch in fetches:
                fetch.result()
        except Exception as error:
            exported.set_exception(error)
            return
        pools: dict[str, dict[bytes, Any]] = {pool: {} for pool in BLOCKS_PER_LAUNCH}
        for key, block in export.blocks.items():
            pools[block.pool][key] = block.words
        exported.set_result(CachedPrefix(export.tokens, **pools, model_identity=identity))


def _written_pages(spans: Sequence[Span]) -> Iterator[tuple[int, int]]:
    """Yields the DP rank and the id of each page that a step may write to."""

    def between(start: int, end: int, holder: Span | Holder) -> Iterator[tuple[int, int]]:
        return ((holder.dp_rank, page) for page in holder.pages[start // PAGE_TOKENS : pages_for(end)])

    for span in spans:
        yield from between(span.start, span.start + span.length + span.drafts_in_flight, span)
        if span.transfers is not None:
            for copy in (*span.transfers.pages_before, *span.transfers.pages_during):
                for target in copy.targets:
                    yield from between(copy.start, copy.end, target)
