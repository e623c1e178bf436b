"""Makes two runs of a model take their derivatives at the same point, wherever a small error would move them far.

The cache's quantisers turn an error of 0.4% into a whole step of FP8 or FP4 for some values. The indexer's ReLU then
switches on or off, and the slope of Engram's gate has no bound near 0. So the reference records those values, and the
run under test takes them in place of its own, with its own gradients passing straight through.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from dsv4jax.config.units import WINDOW_BLOCK_TOKENS
from dsv4jax.model import engram
from dsv4jax.model.sequences import run_sequences
from pallas_kernels.attention import Keys
from pallas_kernels.indexer import reference as indexer
from pallas_kernels.quantizers import straight_through


@contextlib.contextmanager
def recording():
    """Gives a tape. Once the model has run, it holds the values of each site, by layer."""
    tape = {}

    def store(site, layer, values):
        tape.setdefault(site, {})[int(layer)] = np.array(values)

    def record(site, layer, values):
        jax.debug.callback(functools.partial(store, site), layer, values)
        return values

    with _at_each_site(record):
        yield tape
        jax.effects_barrier()


def replaying(tape):
    """Returns a context in which models take the tape's values."""
    return _at_each_site(functools.partial(_replayed, tape))


def fixed_keys():
    """Returns a context in which a key's value depends only on its place in its block, and so not on the mesh."""

    def fixed(site, layer, values):
        rows, width = values.shape
        block = np.random.default_rng(0).integers(-3, 4, (WINDOW_BLOCK_TOKENS, width)) / 2  # exact in FP8
        return straight_through(values, jnp.asarray(block, values.dtype)[np.arange(rows) % len(block)])

    return _at_each_site(fixed)


def _replayed(tape, site, layer, values):
    by_layer = tape[site]
    stack = np.stack([by_layer.get(i, np.zeros(values.shape, np.float32)) for i in range(max(by_layer) + 1)])
    return straight_through(values, jnp.asarray(stack)[layer])


@contextlib.contextmanager
def _at_each_site(edit):
    score = indexer.score
    gate = engram.gate

    def edited(site, pool, layer):
        stored = pool.decode(pool.data[layer], pool.scales[layer]) if pool.packed else pool.data[layer]
        values = edit((site, stored.shape), layer, stored)
        if not pool.packed:
            return dataclasses.replace(pool, data=pool.data.at[layer].set(values))
        data, scales = pool.encode(values)  # the gradient passes through the shadow, as before
        return dataclasses.replace(pool, data=pool.data.at[layer].set(data), scales=pool.scales.at[layer].set(scales))

    def keys(pool, layer, indices, counts):
        return Keys(edited(("keys", indices.shape[1]), pool, layer), layer, indices, counts)

    def index_scores(q, head_weights, pool, layer, rows):
        return score(edit(("queries", q.shape), layer, q), head_weights, edited("index", pool, layer), layer, rows)

    run_sequences.clear_cache()
    try:
        with (
            mock.patch("dsv4jax.model.attention.Keys", keys),
            mock.patch("dsv4jax.model.indexer.reference", mock.Mock(wraps=indexer, score=index_scores)),
            mock.patch.object(engram, "gate", lambda match: gate(edit(("gate", match.shape), 0, match))),
        ):
            yield
    finally:
        run_sequences.clear_cache()
