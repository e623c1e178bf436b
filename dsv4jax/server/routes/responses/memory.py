"""The two ways in which a client gets an earlier output item back into a request without holding its text."""

import base64
import collections
import threading
from typing import Any

from dsv4jax.server.wire.limits import MAX_REMEMBERED_BYTES

_SEAL_PREFIX = "dsv4jax:"
_BYTES_PER_ITEM = 1024  # about what an item takes beside its text


class RecentItems:
    """The output items that were made or used most recently, for `item_reference`. Thread-safe.

    The Vercel AI SDK sends only an item's id unless it is told that nothing is stored. Ids are random, so a client
    can name only the items that it was sent.
    """

    def __init__(self, max_bytes: int = MAX_REMEMBERED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._items: collections.OrderedDict[str, tuple[dict[str, Any], int]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def add(self, item: dict[str, Any], text_bytes: int) -> None:
        """Remembers an item, and forgets the least recently used ones to make room."""
        size = text_bytes + _BYTES_PER_ITEM
        with self._lock:
            self._items[item["id"]] = item, size
            self._bytes += size
            while self._bytes > self._max_bytes:
                _, (_, forgotten) = self._items.popitem(last=False)
                self._bytes -= forgotten

    def get(self, item_id: str) -> dict[str, Any] | None:
        """Returns an item, or None if it was never made here or has been forgotten."""
        with self._lock:
            if item_id not in self._items:
                return None
            self._items.move_to_end(item_id)
            return self._items[item_id][0]


recent_items = RecentItems()


def seal(reasoning: str) -> str:
    """Returns an `encrypted_content`. It is only encoded, since the same reply gives the reasoning in the clear."""
    return _SEAL_PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Returns the reasoning in an `encrypted_content`, or "" if another server made it."""
    if not sealed.startswith(_SEAL_PREFIX):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_SEAL_PREFIX), validate=True).decode()
    except ValueError:
        return ""
