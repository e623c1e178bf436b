import numpy as np

from dsv4jax.server.kv_transfer.protocol import ROW_WORDS
from tests.support.fake_runner import FakeCacheIO

LARGE_WORDS = 2**20


class LargeCacheIO(FakeCacheIO):
    """Repeats each block's contents to 4 MB, so that a transfer lasts long enough to be interrupted."""

    def __init__(self, memories):
        super().__init__(memories)
        self._real_words = self.words
        self.words = dict.fromkeys(self.words, LARGE_WORDS)
        self.format = self.format | dict.fromkeys(ROW_WORDS.values(), LARGE_WORDS)

    def fetch(self, blocks):
        return [
            block if len(block) == LARGE_WORDS else np.resize(block, LARGE_WORDS) for block in super().fetch(blocks)
        ]

    def stage(self, pool, moves):
        return [(rank, block, rows[-self._real_words[pool] // 2 :]) for rank, block, rows in super().stage(pool, moves)]
