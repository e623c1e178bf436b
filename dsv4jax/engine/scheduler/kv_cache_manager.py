"""One DP rank's KV cache: which request holds which pages and window blocks, and which prefixes they can resume."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.contract import Limits, Pool, pages_for, window_reach
from dsv4jax.engine.scheduler.block_pool import BlockPool, EvictionPriority
from dsv4jax.engine.scheduler.state import RequestState

_BLOCKS_PER_PAGE = PAGE_TOKENS // WINDOW_BLOCK_TOKENS
_LANDMARK_PAGES = 32  # a long sequence stays resumable this often, for a tenth more memory
_LOWER_ONLY = b"lower"  # ends the key of a window block that is right only in the model's lower layers
_TAIL = b"the tail of a prompt"  # ends keys that never enter the prefix cache; too long for a digest to match by chance

type Block = tuple[Pool, int, bytes]  # a request's block: its pool, its index in the block table, and its key
type Lookup = Callable[[Pool, bytes], bool]  # tells whether there is a block with this key


@dataclasses.dataclass(slots=True)
class BlockTable:
    """The pages and window blocks of one request on one rank. Only that rank's `KVCacheManager` writes to it."""

    pages: list[int]  # indexed by position // PAGE_TOKENS
    window_blocks: list[int]  # indexed by position // WINDOW_BLOCK_TOKENS
    first_window_block: int  # the entries of `window_blocks` before this one have been released
    cacheable: bool  # its pages may enter the prefix cache
    num_inserted_pages: int  # the pages before this one have done so
    branch_points: set[int] = dataclasses.field(default_factory=set)  # page counts after which other requests differ
    # The indices of the window blocks whose upper layers have been skipped, or have read what was skipped.
    lower_only: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True, slots=True)
class PrefixMatch:
    """How much of a request's start is in the prefix cache."""

    known_pages: int  # these pages are there
    resumable_pages: int  # and for these, so is the sliding window that ends with the last of them
    window_keys: dict[int, bytes]  # of that window's blocks, by their indices
    tail: Sequence[Block] = ()  # from `tail_blocks`, if all that comes before them is resumable

    def tokens(self, request: RequestState) -> int:
        """Returns the position at which the request resumes."""
        return request.prompt_length - 1 if self.tail else self.resumable_pages * PAGE_TOKENS

    def blocks(self, request: RequestState) -> Iterator[Block]:
        """Yields each block that the request resumes from."""
        for index, digest in enumerate(request.page_digests[: self.resumable_pages]):
            yield "pages", index, digest
        for index, key in self.window_keys.items():
            yield "window_blocks", index, key
        yield from self.tail


def is_tail(key: bytes) -> bool:
    """Tells whether a key is one of those from `tail_blocks`."""
    return key.endswith(_TAIL)


def max_reusable_pages(request: RequestState) -> int:
    """Returns the most pages that may come from the prefix cache. The last token is always computed, for its logits."""
    if request.needs_prompt_logprobs:
        return 0
    return min(len(request.page_digests), (len(request.tokens) - 1) // PAGE_TOKENS)


class KVCacheManager:
    """Owns one rank's two pools, the block table of each request that uses them, and the prefix cache in them.

    Args:
        limits: The sizes of the pools and of the sliding window.
        prefix_cache: Whether full pages stay findable for later requests.
    """

    def __init__(self, limits: Limits, prefix_cache: bool):
        self.page_pool = BlockPool(limits.pages)
        self.window_pool = BlockPool(limits.window_blocks)
        self.pools: dict[Pool, BlockPool] = {"pages": self.page_pool, "window_blocks": self.window_pool}
        self.block_tables: dict[RequestState, BlockTable] = {}
        self.guest_tables: dict[RequestState, BlockTable] = {}  # of other ranks' requests, which this one helps
        self._prefix_cache = prefix_cache
        self._reach = window_reach(limits.window)
        self._upper_reach = limits.upper_reach

    def match_prefix(self, request: RequestState, exists: Lookup | None = None) -> PrefixMatch:
        """Looks the request up in this rank's pools, or else with `exists`. The answer holds until they change."""
        exists = exists or self._has
        most = max_reusable_pages(request)
        known = 0
        while known < most and exists("pages", request.page_digests[known]):
            known += 1
        resumable = known
        while (window_keys := self._find_window(request, resumable, known_pages=known, exists=exists)) is None:
            resumable -= 1
        return PrefixMatch(known, resumable, window_keys)

    def tail_blocks(self, request: RequestState, match: PrefixMatch) -> list[Block]:
        """Returns the blocks with which a prompt can resume at its last token, or none unless the match is whole.

        They hold the prompt's tail, which is what follows the last page that the prefix cache can give. They may hold
        the last token as well: like a rejected draft token, it is overwritten before anything reads it.
        """
        last = request.prompt_length - 1
        page, length = divmod(last, PAGE_TOKENS)
        is_fresh = len(request.tokens) == request.prompt_length and not request.needs_prompt_logprobs
        if not (length and is_fresh and match.resumable_pages == page):
            return []
        first = max(page * _BLOCKS_PER_PAGE, self.window_before(last).start)
        places: list[tuple[Pool, int]] = [("pages", page), ("slots", 0)]
        places += [("window_blocks", index) for index in range(first, cdiv(last, WINDOW_BLOCK_TOKENS))]
        digest = request.digest(request.prompt_length)
        return [(pool, index, digest + f"{pool} {index}".encode() + _TAIL) for pool, index in places]

    def block_id(self, request: RequestState, pool: Pool, index: int) -> int:
        """Returns where on this rank a running request has one of its blocks."""
        return request.slot if pool == "slots" else int(getattr(self.block_tables[request], pool)[index])

    def pages_missing(self, request: RequestState, match: PrefixMatch) -> int:
        """Returns how many pages of the match would have to be restored to this rank."""
        return sum(digest not in self.page_pool for digest in request.page_digests[: match.resumable_pages])

    def window_fits(self, request: RequestState, match: PrefixMatch) -> bool:
        """Tells whether `allocate` would find the window blocks that it takes."""
        before_tail = sum(not self.window_pool.is_held(key) for key in match.window_keys.values())
        return before_tail + _window_blocks_in_tail(request, match) <= self.window_pool.num_available

    def pages_needed(self, request: RequestState, match: PrefixMatch) -> int:
        """Returns how many of the available pages `allocate` would take."""
        shared = request.page_digests[: match.resumable_pages]
        return pages_for(len(request.tokens)) - sum(map(self.page_pool.is_held, shared))

    def allocate(self, request: RequestState, match: PrefixMatch) -> None:
        """Makes the request's table: its cached prefix, and pages for all other tokens, so a prefill never waits.

        A block of the match that this rank lacks gets an empty one, which the caller has to restore.
        """
        hit = match.resumable_pages
        pages = _share_or_allocate(self.page_pool, request.page_digests[:hit], self._share_page)
        pages += [self.page_pool.allocate() for _ in range(hit, pages_for(len(request.tokens)))]
        window = self._window_after(hit)
        keys = match.window_keys
        blocks = _share_or_allocate(self.window_pool, list(keys.values()), self._share_window_block)
        blocks += [self.window_pool.allocate() for _ in range(_window_blocks_in_tail(request, match))]
        self.block_tables[request] = table = BlockTable(
            pages=pages,
            window_blocks=[-1] * window.start + blocks,
            first_window_block=window.start,
            cacheable=self._prefix_cache,
            num_inserted_pages=hit,
        )
        table.lower_only.update(index for index, key in keys.items() if key != _window_key(request, index))
        if table.lower_only:
            self._mark_skipped(table, hit * PAGE_TOKENS, hit * PAGE_TOKENS)
        if match.known_pages > hit:
            self.mark_branch_point(request, match.known_pages)

    def insert_restored(self, request: RequestState) -> None:
        """Inserts the blocks of the request's `restore` in the prefix cache, now that they have been written."""
        if self.block_tables[request].cacheable:
            for move in request.restore:
                if not is_tail(move.key):
                    self.pools[move.host.pool].insert(move.block, move.key, EvictionPriority.USEFUL)

    def mark_branch_point(self, request: RequestState, pages: int) -> None:
        """Notes that another request shares just this many pages, so the window after them is worth keeping."""
        self.block_tables[request].branch_points.add(pages)

    def try_skipping(self, request: RequestState, start: int, end: int) -> bool:
        """Tells whether these positions of a prefill may skip the upper layers, and if so takes it that they do.

        The windows have to be exact at each branch point, and at the last page boundary, where a later turn resumes.
        """
        if not self._upper_reach or request.needs_prompt_logprobs:
            return False
        table = self.block_tables[request]
        resume_points = {*table.branch_points, (len(request.tokens) - 1) // PAGE_TOKENS}
        ahead = [pages for pages in resume_points if pages * PAGE_TOKENS > start]
        if not ahead or end > self._skippable_before(min(ahead)):
            return False
        self._mark_skipped(table, start, end)
        return True

    def grow_pages(self, request: RequestState, tokens: int) -> int:
        """Adds pages for up to this many tokens after the computed ones, and returns how many tokens have room."""
        pages = self.block_tables[request].pages
        return _grow(pages, self.page_pool, unit=PAGE_TOKENS, start=request.num_computed, tokens=tokens)

    def grow_window(self, request: RequestState, tokens: int) -> int:
        """Does for window blocks what `grow_pages` does for pages."""
        blocks = self.block_tables[request].window_blocks
        return _grow(blocks, self.window_pool, unit=WINDOW_BLOCK_TOKENS, start=request.num_computed, tokens=tokens)

    def advance(self, requests: Iterable[RequestState]) -> None:
        """Inserts each request's full pages in the prefix cache, and releases the blocks behind its window."""
        for request in requests:
            table = self.block_tables[request]
            if request.num_computed // PAGE_TOKENS > table.num_inserted_pages and table.cacheable:
                self._insert_full_pages(request, table)
            while table.first_window_block < (request.num_computed - self._reach) // WINDOW_BLOCK_TOKENS:
                self.window_pool.release(table.window_blocks[table.first_window_block])
                table.first_window_block += 1

    def next_table_change(self, position: int) -> int:
        """Returns the first position, from this one on, that ends a window block or moves the window past one.

        Decoding the positions between the two needs no call of `grow_pages`, `grow_window` or `advance`.
        """
        to_block_end = (-1 - position) % WINDOW_BLOCK_TOKENS
        to_release = (self._reach - 1 - position) % WINDOW_BLOCK_TOKENS
        return position + min(to_block_end, to_release)

    def free(self, request: RequestState) -> None:
        """Releases all that the request holds. What it has inserted in the prefix cache stays findable."""
        self.advance([request])
        table = self.block_tables.pop(request)
        for block in table.window_blocks[table.first_window_block :]:
            self.window_pool.release(block)
        # The last page goes first, so that a prefix is evicted from its end.
        for index in reversed(range(len(table.pages))):
            if table.cacheable and index < table.num_inserted_pages and not request.restore:
                # The page may be a private copy of one that has since aged or gone, so it is inserted again.
                self.page_pool.insert(table.pages[index], request.page_digests[index], EvictionPriority.USEFUL)
            self.page_pool.release(table.pages[index])

    def window_before(self, position: int) -> range:
        """Returns the indices of the earlier window blocks that the token at this position reads."""
        return range(max(position - self._reach, 0) // WINDOW_BLOCK_TOKENS, position // WINDOW_BLOCK_TOKENS)

    def window_blocks_to_keep(self, request: RequestState, start: int) -> set[int]:
        """Returns the indices of the blocks that the request or the prefix cache needs, after a chunk from `start`."""
        kept = set(self.window_before(request.num_computed))
        if request.export is not None:  # The other engine computes the last token again.
            kept.update(self.window_before(request.num_computed - 1))
        if self.block_tables[request].cacheable:
            for page in range(start // PAGE_TOKENS, request.num_computed // PAGE_TOKENS):
                kept.update(self._window_after(page + 1))
        return kept

    def lend_pages(self, request: RequestState) -> None:
        """Makes a guest table, with pages for all the request's tokens. None of them will enter the prefix cache."""
        pages = [self.page_pool.allocate() for _ in range(pages_for(len(request.tokens)))]
        self.guest_tables[request] = BlockTable(
            pages=pages, window_blocks=[], first_window_block=0, cacheable=False, num_inserted_pages=0
        )

    def lend_window(self, request: RequestState, start: int, end: int) -> None:
        """Gives a guest the window blocks that its slice from `start` to `end` reads and writes, for one step."""
        table = self.guest_tables[request]
        first = self.window_before(start).start
        blocks = [self.window_pool.allocate() for _ in range(first, end // WINDOW_BLOCK_TOKENS)]
        table.first_window_block = first
        table.window_blocks = [-1] * first + blocks

    def take_back_window(self, request: RequestState) -> None:
        """Releases a guest's window blocks."""
        table = self.guest_tables[request]
        for block in table.window_blocks[table.first_window_block :]:
            self.window_pool.release(block)
        table.first_window_block = len(table.window_blocks)

    def take_back_pages(self, request: RequestState) -> None:
        """Releases a guest's pages, and drops its table. Its window blocks have been taken back."""
        for page in self.guest_tables.pop(request).pages:
            self.page_pool.release(page)

    def drop_prefix_cache(self) -> None:
        """Forgets every prefix. Running requests insert nothing more, since they build on what was dropped."""
        self.page_pool.forget_all()
        self.window_pool.forget_all()
        for table in self.block_tables.values():
            table.cacheable = False

    def _skippable_before(self, pages: int) -> int:
        """Returns how many positions may skip the upper layers, if the window after this many pages is to be exact."""
        return self._window_after(pages).start * WINDOW_BLOCK_TOKENS - self._upper_reach

    def _mark_skipped(self, table: BlockTable, start: int, end: int) -> None:
        table.lower_only.update(range(start // WINDOW_BLOCK_TOKENS, cdiv(end + self._upper_reach, WINDOW_BLOCK_TOKENS)))

    def _has(self, pool: Pool, key: bytes) -> bool:
        return key in self.pools[pool]

    def _find_window(
        self, request: RequestState, pages: int, *, known_pages: int, exists: Lookup
    ) -> dict[int, bytes] | None:
        """Maps the index of each window block after this many pages to its key, or returns None if one is not there.

        Far enough before the end of the known pages, the request could itself have skipped. Lower layers will then do.
        """
        could_skip = self._upper_reach and pages * PAGE_TOKENS <= self._skippable_before(known_pages)
        endings = (b"", _LOWER_ONLY) if could_skip else (b"",)
        found = {}
        for index in self._window_after(pages):
            keys = (_window_key(request, index) + ending for ending in endings)
            key = next((key for key in keys if exists("window_blocks", key)), None)
            if key is None:
                return None
            found[index] = key
        return found

    def _share_page(self, key: bytes) -> int:
        return self.page_pool.share(key, EvictionPriority.REUSED)

    def _share_window_block(self, key: bytes) -> int:
        # One request resuming where another ended is a conversation, which moves on and leaves the block behind.
        # A request that resumes anywhere else has found a branch point.
        if self.window_pool.priority(key) == EvictionPriority.USEFUL:
            return self.window_pool.share(key, EvictionPriority.USEFUL)
        return self.window_pool.share(key, EvictionPriority.REUSED)

    def _window_after(self, pages: int) -> range:
        """Returns the indices of the window blocks that the token after this many pages reads."""
        return self.window_before(pages * PAGE_TOKENS)

    def _insert_full_pages(self, request: RequestState, table: BlockTable) -> None:
        def key(index: int) -> bytes:
            return _window_key(request, index) + (_LOWER_ONLY if index in table.lower_only else b"")

        request.hash_pages()
        # A page whose last token is still in flight has no digest yet.
        full_pages = min(request.num_computed // PAGE_TOKENS, len(request.page_digests))
        for page in range(table.num_inserted_pages, full_pages):
            self.page_pool.insert(table.pages[page], request.page_digests[page], EvictionPriority.USEFUL)
            # The newest boundary may prove to be the last, where the next turn of a conversation resumes.
            # The one before it no longer can.
            if not _is_landmark(request, page):
                for index in self._window_after(page):
                    self.window_pool.demote(key(index))
            priority = EvictionPriority.REUSED if page + 1 in table.branch_points else EvictionPriority.USEFUL
            for index in self._window_after(page + 1):
                if index >= table.first_window_block:
                    self.window_pool.insert(table.window_blocks[index], key(index), priority)
            table.num_inserted_pages = page + 1


def _share_or_allocate(pool: BlockPool, keys: Sequence[bytes], share: Callable[[bytes], int]) -> list[int]:
    """Returns a block for each key. Those that the pool has are taken first, or an allocation might evict them."""
    shared = {key: share(key) for key in keys if key in pool}
    return [shared[key] if key in shared else pool.allocate() for key in keys]


def _grow(blocks: list[int], pool: BlockPool, *, unit: int, start: int, tokens: int) -> int:
    """Appends blocks of `unit` positions until `tokens` fit from `start` on, and returns how many do."""
    while len(blocks) * unit < start + tokens:
        if not pool.num_available:
            return len(blocks) * unit - start
        blocks.append(pool.allocate())
    return tokens


def _window_blocks_in_tail(request: RequestState, match: PrefixMatch) -> int:
    return cdiv(match.tokens(request), WINDOW_BLOCK_TOKENS) - match.resumable_pages * _BLOCKS_PER_PAGE


def _window_key(request: RequestState, index: int) -> bytes:
    """Returns the prefix cache's key for the request's window block of this index."""
    page, part = divmod(index, _BLOCKS_PER_PAGE)
    return request.page_digests[page] + bytes([part])


def _is_landmark(request: RequestState, pages: int) -> bool:
    """Tells whether a later request is likely to resume after this many pages."""
    ends_prompt = (request.prompt_length - 1) // PAGE_TOKENS <= pages <= request.prompt_length // PAGE_TOKENS
    return ends_prompt or pages % _LANDMARK_PAGES == 0
