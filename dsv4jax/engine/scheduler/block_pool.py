"""Reference-counted pools of pages and window blocks, whose unused items stay findable until their room is needed."""

import enum
from collections import OrderedDict


class EvictionPriority(enum.IntEnum):
    """Cached items are evicted in this order, and the least recently used first among equals."""

    SPARE = 0
    USEFUL = 1
    REUSED = 2


class BlockPool:
    """Each item is free, held by one or more requests, or cached: held by none, but still findable by its key."""

    def __init__(self, size: int):
        self.size = size
        self._free = list(reversed(range(size)))
        self._holders = [0] * size
        self._keys: list[bytes | None] = [None] * size
        self._worth = [EvictionPriority.SPARE] * size
        self._by_key: dict[bytes, int] = {}
        self._cached: list[OrderedDict[int, None]] = [OrderedDict() for _ in EvictionPriority]
        self.held = 0

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return self.size - self.held

    @property
    def cached(self) -> int:
        return self.available - self.free

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def is_held(self, key: bytes) -> bool:
        return self._holders[self._by_key[key]] > 0

    def allocate(self) -> int:
        """An item to write to. The caller has checked `available`."""
        if self._free:
            item = self._free.pop()
        else:
            item, _ = next(filter(None, self._cached)).popitem(last=False)
            self._forget(item)
        self._holders[item] = 1
        self.held += 1
        return item

    def worth(self, key: bytes) -> EvictionPriority:
        return self._worth[self._by_key[key]]

    def share(self, key: bytes, worth: EvictionPriority) -> int:
        """The item published under `key`, to read only."""
        item = self._by_key[key]
        if not self._holders[item]:
            del self._cached[self._worth[item]][item]
            self.held += 1
        self._holders[item] += 1
        self._worth[item] = worth
        return item

    def release(self, item: int) -> None:
        self._holders[item] -= 1
        if self._holders[item]:
            return
        self.held -= 1
        if self._keys[item] is None:
            self._free.append(item)
            return
        self._cached[self._worth[item]][item] = None
        # Protecting reused items keeps some hits when more conversations take turns than fit, where plain LRU would
        # keep none. The cap stops prefixes that nobody sends any more from squeezing out new ones.
        if len(self._cached[EvictionPriority.REUSED]) > self.size // 2:
            self._rank(next(iter(self._cached[EvictionPriority.REUSED])), EvictionPriority.USEFUL)

    def publish(self, item: int, key: bytes, worth: EvictionPriority) -> None:
        """Makes a held item, never to be written again, findable. If an equal one already is, refreshes that."""
        if key in self._by_key:
            twin = self._by_key[key]
            self._rank(twin, max(worth, self._worth[twin]))
        else:
            self._by_key[key], self._keys[item], self._worth[item] = item, key, worth

    def demote(self, key: bytes) -> None:
        """Offers an item for eviction ahead of the others, unless it has been reused."""
        if key in self._by_key and self._worth[self._by_key[key]] == EvictionPriority.USEFUL:
            self._rank(self._by_key[key], EvictionPriority.SPARE)

    def forget_all(self) -> None:
        for cached in self._cached:
            self._free.extend(cached)
            cached.clear()
        self._by_key.clear()
        self._keys = [None] * self.size

    def _rank(self, item: int, worth: EvictionPriority) -> None:
        if not self._holders[item]:
            del self._cached[self._worth[item]][item]
            self._cached[worth][item] = None
        self._worth[item] = worth

    def _forget(self, item: int) -> None:
        key, self._keys[item] = self._keys[item], None
        assert key is not None
        del self._by_key[key]
