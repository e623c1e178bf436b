"""The prefix cache's second tier: blocks that the DP ranks have evicted, in host memory."""

import collections
from collections.abc import Mapping

from dsv4jax.engine.contract import HostBlock, Pool


class HostCache:
    """Keeps pages and window blocks under their keys, and drops the least recently evicted when it is full.

    A rank evicts a prefix from its end, so this does too.

    Args:
        capacity_bytes: How much it holds at most.
        block_words: The length of a block of each pool, in words of four bytes.
    """

    def __init__(self, capacity_bytes: int, block_words: Mapping[Pool, int]):
        self._block_bytes = {pool: 4 * words for pool, words in block_words.items()}
        smallest = self._block_bytes["pages"] + self._block_bytes["window_blocks"]
        if capacity_bytes < smallest:
            raise ValueError(
                f"host_cache_gb is {capacity_bytes / 1e9:g}, and a page with a window block takes {smallest / 1e9:g}"
            )
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.spilled = collections.Counter[Pool]()  # how many blocks it has taken in
        self.dropped = collections.Counter[Pool]()  # how many it has lost for want of room
        self._blocks: collections.OrderedDict[bytes, HostBlock] = collections.OrderedDict()  # the next to go is first

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def get(self, key: bytes) -> HostBlock | None:
        """Returns the block under this key. It stays valid for as long as the caller keeps it."""
        return self._blocks.get(key)

    def add(self, key: bytes, block: HostBlock) -> None:
        """Takes a block whose key is new, and makes room for it."""
        self._blocks[key] = block
        self.used_bytes += self._block_bytes[block.pool]
        self.spilled[block.pool] += 1
        while self.used_bytes > self.capacity_bytes:
            _, oldest = self._blocks.popitem(last=False)
            self.used_bytes -= self._block_bytes[oldest.pool]
            self.dropped[oldest.pool] += 1

    def refresh(self, key: bytes) -> None:
        """Makes a block the last to go."""
        self._blocks.move_to_end(key)

    def demote(self, key: bytes) -> None:
        """Makes a block the first to go, since a rank has it again. While it stays, its next eviction costs no copy."""
        self._blocks.move_to_end(key, last=False)

    def clear(self) -> None:
        """Drops every block."""
        self._blocks.clear()
        self.used_bytes = 0
