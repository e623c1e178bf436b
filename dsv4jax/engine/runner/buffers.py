"""Keeps the addresses of a step's device arrays the same from one step to the next.

XLA records a kernel into its CUDA graph again whenever one of the kernel's buffers has moved. If a step's scratch
memory moves, that is every kernel, and it costs the host over a millisecond.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dsv4jax.engine.runner.programs import Buffer
from dsv4jax.parallel.mesh import BY_EXPERT, BY_REQUEST, put

_HOLES = 16
_HOLE_BYTES = 2**18


class IntermediateBuffers:
    """Holds the latest array of each intermediate. The next program that writes one takes the old array as a donation.

    A newly allocated output as large as the logits would land in front of the scratch memory and move it.
    """

    def __init__(self, mesh: Mesh):
        self._sharding = NamedSharding(mesh, BY_REQUEST)
        self.arrays: dict[Buffer, jax.Array] = {}

    def get(self, buffers: Sequence[Buffer]) -> list[jax.Array]:
        """Returns the arrays of these buffers. Each is allocated on its first use."""
        for buffer in buffers:
            if buffer not in self.arrays:
                self.arrays[buffer] = put(np.zeros(buffer.shape, buffer.dtype), self._sharding)
        return [self.arrays[buffer] for buffer in buffers]

    def replace(self, buffers: Sequence[Buffer], arrays: Sequence[jax.Array]) -> None:
        """Takes the arrays that a program has returned in place of those donated to it."""
        self.arrays.update(zip(buffers, arrays, strict=True))


def fence_off_holes(mesh: Mesh) -> list[jax.Array]:
    """Leaves holes in each GPU's heap for the small inputs and outputs, which are new in every step.

    The allocator takes the smallest hole that fits, so those arrays no longer land in front of the scratch memory.

    Returns:
        The arrays between the holes, which the caller must keep alive.
    """
    piece = np.zeros(mesh.size * _HOLE_BYTES, np.uint8)
    pieces = jax.block_until_ready([put(piece, NamedSharding(mesh, BY_EXPERT)) for _ in range(2 * _HOLES)])
    return pieces[1::2]
