"""Engram: each token fetches rows of a large table by the hashes of its n-grams, and adds them to its streams."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32, Int32, Int64, UInt32
from tokenizers import Tokenizer

from dsv4jax.config import Config
from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.model.engram_tables import HostTable, Rows, decode, read_from_devices, read_from_host
from dsv4jax.model.linear import Fixed, Linear
from dsv4jax.model.token_classes import token_classes
from dsv4jax.parallel.mesh import put
from pallas_kernels.mhc import Residual, settled, write_back
from pallas_kernels.rotary import rms

# What a step has of a layer's rows before its first layer: the rows if the table is on the host, or else addresses.
type Lookup = Rows[Array] | Int32[Array, "tokens columns"]

_MIN_MATCH = 1e-6  # keeps the gradient of the gate's square root finite


class Engram(nnx.Module):
    """The Engram of every layer that has one.

    Args:
        setup: The model's context.
        weights: The model's weights.
        tokenizer: Gives the token classes. Only random weights may go without, and their classes are then arbitrary.
    """

    def __init__(self, setup: ModelContext, weights: Weights, tokenizer: Tokenizer | None):
        config = setup.config
        assert config.engram is not None
        self.setup = setup
        self.spec = config.engram
        self.tables = nnx.Dict({str(layer): Fixed(weights[f"engram.tables.{layer}"]) for layer in config.engram_rows})
        self.wkv = Linear(setup, weights["engram.wkv"])
        self.q_weight = nnx.Param(weights["engram.q_weight"])
        self.k_weight = nnx.Param(weights["engram.k_weight"])
        if tokenizer is None:
            classes = np.arange(config.vocab_size) % self.spec.compressed_vocab_size
        else:
            classes = token_classes(config, tokenizer)
        self.products = Fixed(put(hash_products(config, classes), jax.NamedSharding(setup.mesh, jax.P())))

    @property
    def host_tables(self) -> dict[int, HostTable]:
        """The tables by their layer if they are in host memory, and otherwise nothing."""
        tables = {int(layer): table.get_value() for layer, table in self.tables.items()}
        return {layer: table for layer, table in tables.items() if isinstance(table, HostTable)}

    def look_up(self, ngrams: Int32[Array, "tokens n"]) -> dict[int, Lookup]:
        """Hashes each token's n-grams for every Engram layer. `ngrams[:, i]` is the token i positions earlier."""
        products = self.products[...]
        addresses = {
            layer: hash_addresses(products[index], ngrams, self.spec.moduli[index])
            for index, layer in enumerate(self.setup.config.engram_rows)
        }
        return dict(read_from_host(self.host_tables, addresses, self.setup.backend) if self.host_tables else addresses)

    def __call__(self, residual: Residual, lookup: Lookup, layer: int) -> Residual:
        """Adds one value to each of a token's streams, gated by how well that stream matches a key of its own."""
        config = self.setup.config
        index = list(config.engram_rows).index(layer)
        streams = write_back(residual)
        tokens, n, hidden = streams.shape
        if isinstance(lookup, Rows):
            rows = lookup
        else:
            shard = self.tables[str(layer)].get_value()
            rows = read_from_devices(self.setup.topology, shard, lookup, after=residual.branch[0, 0])

        embedded = decode(rows).astype(streams.dtype).reshape(tokens, -1)
        projected = self.wkv(embedded, index).reshape(tokens, n + 1, hidden)
        queries = rms(streams, config.rms_norm_eps) * self.q_weight[index]
        keys = rms(projected[:, :n], config.rms_norm_eps) * self.k_weight[index]
        match = (queries * keys).sum(-1, keepdims=True) / math.sqrt(hidden)
        return settled((streams + gate(match) * projected[:, n:]).astype(streams.dtype), residual.read)


def gate(match: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Returns the sigmoid of the signed square root. Near 0 its slope is steep, and depends on the last bits."""
    return jax.nn.sigmoid(jnp.copysign(jnp.sqrt(jnp.maximum(jnp.abs(match), _MIN_MATCH)), match))


def hash_products(
    config: Config, classes: Int64[np.ndarray, "vocabulary"]
) -> UInt32[np.ndarray, "layers vocabulary n 2"]:
    """Returns each token's class times each multiplier, as a high and a low word, since JAX's integers have 32 bits."""
    assert config.engram is not None
    multipliers = np.array([config.engram.multipliers(layer) for layer in config.engram_rows], np.int64)
    products = classes[:, None] * multipliers[:, None, :]
    return np.stack(np.divmod(products, 2**32), axis=-1).astype(np.uint32)


def hash_addresses(
    products: UInt32[Array, "vocabulary n 2"], ngrams: Int32[Array, "tokens n"], moduli: tuple[int, ...]
) -> Int32[Array, "tokens columns"]:
    """Returns the row of one table that each token fetches for each column.

    An n-gram's hash is the XOR of its tokens' products. Each column takes that modulo its prime, within its own rows.
    """
    n = ngrams.shape[1]
    terms = products[ngrams, jnp.arange(n)]
    hashes = [terms[:, 0]]
    for back in range(1, n):
        hashes.append(hashes[-1] ^ terms[:, back])
    by_column = jnp.stack(hashes[1:], axis=1).repeat(len(moduli) // (n - 1), axis=1)
    high, low = jnp.unstack(by_column, axis=-1)

    # This is long division. It brings down as many bits of the low word as fit beside a remainder.
    primes = np.array(moduli, np.uint32)
    digit_bits = 32 - max(moduli).bit_length()
    remainder = high % primes
    for bits_left in range(32, 0, -digit_bits):
        bits = min(digit_bits, bits_left)
        digit = (low >> (bits_left - bits)) & (2**bits - 1)
        remainder = ((remainder << bits) | digit) % primes
    first_rows = np.cumsum((0, *moduli[:-1]), dtype=np.int32)
    return remainder.astype(jnp.int32) + first_rows
