"""Decides which blocks of the KV cache leave their DP rank, and where a rank gets those that it lacks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from dsv4jax.engine.contract import HostBlock, Move, Pool
from dsv4jax.engine.scheduler.block_pool import EvictionPriority
from dsv4jax.engine.scheduler.dp_rank import DPRank
from dsv4jax.engine.scheduler.host_cache import HostCache
from dsv4jax.engine.scheduler.kv_cache_manager import PrefixMatch, is_tail
from dsv4jax.engine.scheduler.state import RequestState


class Export(NamedTuple):
    """The KV cache of a prompt, on its way to another engine."""

    tokens: int
    blocks: dict[bytes, HostBlock]  # by their keys
    reads: list[Move]  # these bring them to the host


class Offloader:
    """Spills evicted blocks to the host tier, and restores a request's prefix from wherever its blocks are.

    A block may be in the prefix that the request has brought along, in the host tier, or on any rank. The start of a
    conversation is often a system prompt, which one rank still has when the rest has long been evicted.

    Args:
        ranks: All DP ranks.
        host_cache: The host tier. Without one, only a request that brings a prefix is restored.
    """

    def __init__(self, ranks: Sequence[DPRank], host_cache: HostCache | None):
        self._host_cache = host_cache
        self.restored_pages = 0  # from the host tier
        self._ranks = ranks
        self._reads: list[Move] = []
        if host_cache is not None:
            for rank in ranks:
                for pool, blocks in rank.kv_cache.pools.items():
                    blocks.on_evict = functools.partial(self._spill, host_cache, rank.index, pool)

    def match_prefix(self, request: RequestState) -> PrefixMatch | None:
        """Returns the prefix that any rank could resume from, or None if each has to go by its own prefix cache."""
        if self._host_cache is None and request.prefix is None:
            return None
        kv_cache = self._ranks[0].kv_cache
        match = kv_cache.match_prefix(request, functools.partial(self._exists, request))
        if request.prefix is None:
            return match
        tail = kv_cache.tail_blocks(request, match)
        has_tail = all(key in getattr(request.prefix, pool) for pool, _, key in tail)
        return dataclasses.replace(match, tail=tail) if has_tail else match

    def admit(self, request: RequestState, rank: DPRank, match: PrefixMatch) -> None:
        """Adds the request to the rank. If that lacks part of the match, the request gets a `restore`."""
        kv_cache = rank.kv_cache
        # This comes first, since making room on the rank may push these blocks out of the host tier.
        missing = [
            (index, key, self._find(request, pool, key))
            for pool, index, key in match.blocks(request)
            if is_tail(key) or key not in kv_cache.pools[pool]
        ]
        rank.add(request, match)
        request.restore = [
            Move(rank.index, kv_cache.block_id(request, host.pool, index), key, host) for index, key, host in missing
        ]
        if not missing:
            request.prefix = None

    def finish_restore(self, request: RequestState) -> None:
        """Lets a request run, now that the writes of all its blocks have been launched."""
        kv_cache = self._ranks[request.dp_rank].kv_cache
        kv_cache.insert_restored(request)
        kv_cache.advance([request])  # a tail has taken it past the window at the end of its whole pages
        # A prefix should go from its end, so its last page is demoted last.
        for move in request.restore:
            if self._host_cache is not None and self._host_cache.get(move.key) is move.host:
                self._host_cache.demote(move.key)
                self.restored_pages += move.host.pool == "pages"
        request.restore = []
        request.prefix = None

    def export(self, request: RequestState) -> Export:
        """Returns what another engine needs to resume a prompt whose last step has just been launched."""
        kv_cache = self._ranks[request.dp_rank].kv_cache
        match = kv_cache.match_prefix(request, functools.partial(self._exists, request))
        blocks = {key: self._find(request, pool, key) for pool, _, key in match.blocks(request)}
        if kv_cache.block_tables[request].cacheable:
            match = dataclasses.replace(match, tail=kv_cache.tail_blocks(request, match))
        # The step may have released the first of these window blocks, but only the next plan can give it away.
        for pool, index, key in match.tail:
            blocks[key] = self._read(request.dp_rank, pool, block=kv_cache.block_id(request, pool, index), key=key)
        return Export(match.tokens(request), blocks, self.take_reads())

    def take_reads(self) -> list[Move]:
        """Returns the blocks to copy to the host. Each must be read before anything writes to it."""
        reads = self._reads
        self._reads = []
        return reads

    def _spill(
        self, host_cache: HostCache, dp_rank: int, pool: Pool, block: int, key: bytes, priority: EvictionPriority
    ) -> None:
        if priority == EvictionPriority.SPARE:  # These are most of the window blocks, and hardly any is used again.
            return
        if key in host_cache:
            host_cache.refresh(key)
        else:
            host_cache.add(key, self._read(dp_rank, pool, block=block, key=key))

    def _exists(self, request: RequestState, pool: Pool, key: bytes) -> bool:
        if request.prefix is not None and key in getattr(request.prefix, pool):
            return True
        if self._host_cache is not None and key in self._host_cache:
            return True
        return any(key in rank.kv_cache.pools[pool] for rank in self._ranks)

    def _find(self, request: RequestState, pool: Pool, key: bytes) -> HostBlock:
        """Returns a block that exists. If only a rank has it, its read is queued."""
        if request.prefix is not None and key in getattr(request.prefix, pool):
            return HostBlock(pool, getattr(request.prefix, pool)[key])
        if self._host_cache is not None and (host := self._host_cache.get(key)):
            return host
        rank = next(rank for rank in self._ranks if key in rank.kv_cache.pools[pool])
        return self._read(rank.index, pool, block=rank.kv_cache.pools[pool].find(key), key=key)

    def _read(self, dp_rank: int, pool: Pool, *, block: int, key: bytes) -> HostBlock:
        host = HostBlock(pool)
        self._reads.append(Move(dp_rank, block, key, host))
        return host
