"""The shape of Engram, which adds to a token's residual streams some rows of a table, found by hashing its n-grams."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

SCALE_BLOCK = 32  # the values of a table's row that share a scale
MAX_NGRAM_SIZE = 9  # a request keeps the window blocks of at least the eight tokens before its latest
_MAX_ROWS = 2**31 - 2**16  # a row's number is an int32, also after a table has been padded to divide among devices
_SEED_PER_LAYER = 10007


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngramSpec:
    """Engram's sizes. Each field is the config's field of that name, after `engram_`.

    Attributes:
        layer_ids: The layers that have a table.
        num_embeddings: The rows of each table.
        max_ngram_size: The longest n-gram. Every length from 2 to this is hashed.
        n_heads: How many rows each n-gram fetches.
        head_dim: The values of a row.
        vocab_size: The fewest rows that one head of one n-gram chooses from.
        compressed_vocab_size: The number of token classes. Tokens that are spelt alike share a class.
        pad_token_id: The token that stands for positions before the start of a sequence.
    """

    layer_ids: tuple[int, ...]
    num_embeddings: tuple[int, ...]
    max_ngram_size: int
    n_heads: int
    head_dim: int
    vocab_size: int
    compressed_vocab_size: int
    pad_token_id: int

    def __post_init__(self) -> None:
        for name, allowed in {
            "max_ngram_size": range(2, MAX_NGRAM_SIZE + 1),
            "n_heads": range(1, 257),
            "head_dim": range(SCALE_BLOCK, 2**16, SCALE_BLOCK),
            "vocab_size": range(2, 2**30),
            "compressed_vocab_size": range(1, 2**29),
            "pad_token_id": range(2**31),
        }.items():
            value = getattr(self, name)
            if type(value) is not int or value not in allowed:
                raise ValueError(f"engram_{name} must lie in {allowed}, not {value!r}")
        if len(self.layer_ids) * self.columns * self.vocab_size > 8 * _MAX_ROWS:
            raise ValueError(f"engram_vocab_size {self.vocab_size} is too large for {len(self.layer_ids)} tables")
        rows = [sum(moduli) for moduli in self.moduli]
        if list(self.num_embeddings or ()) != rows:
            raise ValueError(
                f"engram_num_embeddings is {self.num_embeddings}, but the primes from engram_vocab_size "
                f"{self.vocab_size} give tables of {rows} rows"
            )
        if max(rows) > _MAX_ROWS:
            raise ValueError(f"engram_num_embeddings must be at most {_MAX_ROWS}, not {rows}")

    @property
    def columns(self) -> int:
        """How many rows a token fetches from one table: `n_heads` for the 2-gram, then for the 3-gram, and so on."""
        return (self.max_ngram_size - 1) * self.n_heads

    @property
    def row_bytes(self) -> int:
        """The size of a row: its FP8 values, and their one-byte scales."""
        return self.head_dim + self.head_dim // SCALE_BLOCK

    @functools.cached_property
    def moduli(self) -> tuple[tuple[int, ...], ...]:
        """For each table, the prime number of rows that each column owns. No prime is used twice."""
        primes = _primes_from(self.vocab_size)
        return tuple(tuple(itertools.islice(primes, self.columns)) for _ in self.layer_ids)

    def multipliers(self, layer: int) -> list[int]:
        """Returns the odd factor for the class of a token, of the one before it, and so on. No product passes 2**63."""
        # The model draws these with `default_rng(seed).integers(bound)`, whose results NumPy may change. It promises to
        # keep the generator's raw bits, so that method, which is Lemire's, is repeated here.
        bits = np.random.PCG64(_SEED_PER_LAYER * layer)
        bound = (2**63 - 1) // self.compressed_vocab_size // 2
        factors: list[int] = []
        while len(factors) < self.max_ngram_size:
            draw, remainder = divmod(int(bits.random_raw()) * bound, 2**64)
            if remainder >= 2**64 % bound:
                factors.append(2 * draw + 1)
        return factors


def _primes_from(start: int) -> Iterator[int]:
    return filter(_is_prime, itertools.count(start))


@functools.lru_cache(maxsize=4096)  # every copy of a config finds its primes again
def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
