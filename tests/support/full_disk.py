"""A stand-in for a full disk."""

import contextlib
import resource


@contextlib.contextmanager
def room_for(size):
    """No file can grow past `size` bytes. As on a full disk, a write stops part-way and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
