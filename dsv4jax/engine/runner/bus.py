"""Copies arrays between the devices and ordinary host memory, without delaying the steps.

XLA would copy through a pinned buffer of its own, in a callback on the CUDA driver's one thread. That thread also
reports the end of each step, and writing to fresh memory can keep it busy for a millisecond a megabyte. So here XLA
only ever sees pinned memory, and the calling thread makes the other copy.
"""

import contextlib
import ctypes
import queue
import weakref
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import make_single_device_sharding
from jaxtyping import Int32, UInt32

_BUFFERS = 4  # as many as threads may send at once
_ALIGNMENT_WORDS = 16  # JAX can send a NumPy array to a peer with no copy, if it starts at a multiple of 64 bytes


def to_host(arrays: Sequence[UInt32[jax.Array, "words"]]) -> list[UInt32[np.ndarray, "words"]]:
    """Returns a copy of each array, which lies on one device."""
    places = [make_single_device_sharding(array.device, memory_kind="pinned_host") for array in arrays]
    pinned = jax.block_until_ready(jax.device_put(list(arrays), places))
    # `np.asarray` would have XLA make this copy.
    views = ((ctypes.c_char * array.nbytes).from_address(array.unsafe_buffer_pointer()) for array in pinned)
    return [_aligned_copy(np.frombuffer(view, np.uint32)) for view in views]


def _aligned_copy(words: UInt32[np.ndarray, "words"]) -> UInt32[np.ndarray, "words"]:
    memory = np.empty(len(words) + _ALIGNMENT_WORDS, np.uint32)
    start = -memory.ctypes.data // memory.itemsize % _ALIGNMENT_WORDS
    copy = memory[start : start + len(words)]
    copy[...] = words
    return copy


class SendBuffers:
    """Lends host memory to fill and to pass to `jax.device_put`. Any thread may use it.

    Args:
        device: Any of the devices that are sent to.
        words: The most that a buffer has to hold.
    """

    def __init__(self, device: jax.Device, words: int):
        self._words = words
        self._pinned: queue.SimpleQueue[np.ndarray] | None = None
        if device.platform == "gpu":
            self._pinned = queue.SimpleQueue()
            memory = np.zeros((_BUFFERS, words), np.int32)
            device.client.dma_map(memory.ctypes.data, memory.nbytes)
            weakref.finalize(self, lambda: device.client.dma_unmap(memory.ctypes.data)).atexit = False
            for buffer in memory:
                self._pinned.put(buffer)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Int32[np.ndarray, "words"]]:
        """Yields a buffer. Its transfers must have ended before the block does."""
        if self._pinned is None:  # A CPU's array keeps the memory that it was made from.
            yield np.empty(self._words, np.int32)
            return
        buffer = self._pinned.get()
        try:
            yield buffer
        finally:
            self._pinned.put(buffer)
