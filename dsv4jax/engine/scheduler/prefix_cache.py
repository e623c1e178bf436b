"""One device's pages and window blocks: which request holds which, and which prefixes can be resumed from them."""

import dataclasses

from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import Limits, pages_for, window_reach
from dsv4jax.engine.scheduler.block_pool import BlockPool, EvictionPriority
from dsv4jax.engine.scheduler.sequence import Job

_BLOCKS_PER_PAGE = PAGE_TOKENS // WINDOW_BLOCK_TOKENS
_LANDMARK_PAGES = 32  # a long sequence stays resumable this often, for a tenth more memory


@dataclasses.dataclass(frozen=True, slots=True)
class Match:
    """How much of a request's start a device holds, in pages."""

    known: int  # the pages are there
    resumable: int  # and so is the window that ends with the last of them


def reusable_pages(job: Job) -> int:
    """The most pages that may come from the cache. The last token is always computed, for its logits."""
    return 0 if job.unscored else min(len(job.digests), (len(job.tokens) - 1) // PAGE_TOKENS)


def _block_key(job: Job, block: int) -> bytes:
    page, part = divmod(block, _BLOCKS_PER_PAGE)
    return job.digests[page] + bytes([part])


class PrefixCache:
    def __init__(self, limits: Limits):
        self.pages = BlockPool(limits.pages)
        self.blocks = BlockPool(limits.window_blocks)
        self._reach = window_reach(limits.window)

    def match(self, job: Job) -> Match:
        known, most = 0, reusable_pages(job)
        while known < most and job.digests[known] in self.pages:
            known += 1
        resumable = known
        while not all(_block_key(job, block) in self.blocks for block in self._window_after(resumable)):
            resumable -= 1
        return Match(known, resumable)

    def pages_needed(self, job: Job, match: Match) -> int:
        """By how much `attach` would lower `pages.available`."""
        return pages_for(len(job.tokens)) - sum(map(self.pages.is_held, job.digests[: match.resumable]))

    def attach(self, job: Job, match: Match) -> None:
        """Gives the job its cached prefix, and pages for all its other tokens, so a prefill never waits for one."""
        window = self._window_after(match.resumable)
        job.pages = [self.pages.share(digest, EvictionPriority.REUSED) for digest in job.digests[: match.resumable]]
        job.pages += [self.pages.allocate() for _ in range(match.resumable, pages_for(len(job.tokens)))]
        job.window_blocks = [-1] * window.start + [self._share_block(_block_key(job, block)) for block in window]
        job.first_block = window.start
        job.computed = match.resumable * PAGE_TOKENS
        job.published = match.resumable
        if match.known > match.resumable:
            job.branches.add(match.known)

    def grow_window(self, job: Job, tokens: int) -> int:
        """Adds window blocks for up to this many more tokens, and returns how many have room."""
        while len(job.window_blocks) * WINDOW_BLOCK_TOKENS < job.computed + tokens:
            if not self.blocks.available:
                return len(job.window_blocks) * WINDOW_BLOCK_TOKENS - job.computed
            job.window_blocks.append(self.blocks.allocate())
        return tokens

    def grow_ahead(self, job: Job, tokens: int) -> int:
        """As `grow_window`, and adds pages too if some are available."""
        while len(job.pages) < pages_for(job.computed + tokens) and self.pages.available:
            job.pages.append(self.pages.allocate())
        return self.grow_window(job, min(tokens, len(job.pages) * PAGE_TOKENS - job.computed))

    def advance(self, jobs: list[Job]) -> None:
        """Publishes what each job has filled and releases the blocks behind its window, for later steps to use."""
        for job in jobs:
            if job.computed // PAGE_TOKENS > job.published and job.publishes:
                self._publish(job)
            while job.first_block < (job.computed - self._reach) // WINDOW_BLOCK_TOKENS:
                self.blocks.release(job.window_blocks[job.first_block])
                job.first_block += 1

    def detach(self, job: Job) -> None:
        self.advance([job])
        for block in job.window_blocks[job.first_block :]:
            self.blocks.release(block)
        # Last page first, so that a prefix is evicted from its end.
        for index in reversed(range(len(job.pages))):
            if job.publishes and index < job.published:
                # Again, since the page may be a private copy of one that has since aged or gone.
                self.pages.publish(job.pages[index], job.digests[index], EvictionPriority.USEFUL)
            self.pages.release(job.pages[index])
        job.pages, job.window_blocks, job.computed = [], [], 0

    def clear(self) -> None:
        self.pages.forget_all()
        self.blocks.forget_all()

    def _share_block(self, key: bytes) -> int:
        # One request resuming where another ended is a conversation, which moves on and leaves the block behind.
        # A request that resumes anywhere else has found a branch point.
        return self.blocks.share(
            key,
            EvictionPriority.USEFUL if self.blocks.worth(key) == EvictionPriority.USEFUL else EvictionPriority.REUSED,
        )

    def _window_after(self, pages: int) -> range:
        """The window blocks that the token after this many pages reads."""
        return range(max(pages * PAGE_TOKENS - self._reach, 0) // WINDOW_BLOCK_TOKENS, pages * _BLOCKS_PER_PAGE)

    def _publish(self, job: Job) -> None:
        job.hash_pages()
        while job.published < min(job.computed // PAGE_TOKENS, len(job.digests)):
            page = job.published
            self.pages.publish(job.pages[page], job.digests[page], EvictionPriority.USEFUL)
            # The newest boundary may prove to be the last, where the next turn of a conversation resumes.
            if not self._is_landmark(job, page):
                for block in self._window_after(page):
                    self.blocks.demote(_block_key(job, block))
            worth = EvictionPriority.REUSED if page + 1 in job.branches else EvictionPriority.USEFUL
            for block in self._window_after(page + 1):
                if block >= job.first_block:
                    self.blocks.publish(job.window_blocks[block], _block_key(job, block), worth)
            job.published += 1

    @staticmethod
    def _is_landmark(job: Job, pages: int) -> bool:
        """Whether a later request is likely to resume after this many pages."""
        prompt_end = (job.prompt_length - 1) // PAGE_TOKENS <= pages <= job.prompt_length // PAGE_TOKENS
        return prompt_end or pages % _LANDMARK_PAGES == 0
