"""The threaded loader: small pieces through reused buffers give the same bits as whole layers do."""

import dataclasses
import threading

import chex
import jax
import numpy as np
import pytest

from dsv4jax import Placement
from dsv4jax.checkpoint import stream
from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import make_context, open_checkpoint
from dsv4jax.checkpoint.packing import Packing
from dsv4jax.config import FLASH, PRO
from tests.checkpoint.small import write

# One weight of each way of splitting: by expert, by the rows of a table, by groups and by columns.
PATHS = ("ffn.w13", "embed", "head", "attn.wo_a", "attn.wo_b")


class WholeLayers:
    """Hides that a source can stream."""

    def __init__(self, source):
        self.format, self.array, self.matrix = source.format, source.array, source.matrix


def test_pieces_equal_whole_layers(tmp_path):
    write(tmp_path, experts="nvfp4", n_routed_experts=16, vocab_size=2 * 251)
    setup, source, _ = open_checkpoint(tmp_path, "2x2", "float32", True, "xla")
    specs = [spec for spec in weight_specs(setup.config) if spec.path in PATHS]
    slots = np.random.default_rng(0).permuted(np.tile([*range(16), 3, 3, -1, -1], (2, 1)), axis=1)
    placement = Placement(slots.reshape(2, 4, 5))
    # A piece has three of a device's five slots, so the last chunk overlaps; and two threads reuse their buffers.
    options = stream.StreamOptions(threads=2, piece_bytes=56_000, ahead_bytes=200_000)
    chunks = stream.plan_chunks(packings(setup, specs, source.format, slots=20), options.piece_bytes)
    assert [chunk.position for chunk in chunks if chunk.spec.experts] == [(0, 0), (0, 2), (1, 0), (1, 2)]

    got = assemble(specs, source, setup.mesh, setup.dtype, placement=placement, options=options)
    expected = assemble(specs, WholeLayers(source), setup.mesh, setup.dtype, placement=placement)
    chex.assert_trees_all_equal(got, expected, strict=True)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dsv4jax-read")]


def packings(setup, specs, format_of, slots):
    def of(spec):
        format = format_of(spec) if spec.kind == "matrix" else "dense"
        return Packing.of(spec, format, mesh=setup.mesh, dtype=setup.dtype, slots=slots if spec.experts else 0)

    return [(spec, of(spec)) for spec in specs if spec.kind in ("matrix", "embedding")]


@pytest.mark.parametrize(("config", "mesh"), [(FLASH, 1), (PRO, "2x4")], ids=["flash", "pro"])
def test_real_models_are_read_once_in_small_pieces(config, mesh):
    config = dataclasses.replace(config, num_hidden_layers=4)
    setup = make_context(config, mesh, "bfloat16", True, "xla")
    weights = packings(setup, weight_specs(config), lambda spec: spec.released_as, config.n_routed_experts)
    options = stream.StreamOptions()
    chunks = stream.plan_chunks(weights, options.piece_bytes)
    assert options.threads * stream.Staging([chunk.packing for chunk in chunks]).buffer_bytes <= options.staging_bytes
    for spec, whole in weights:
        own = [chunk for chunk in chunks if chunk.spec is spec and chunk.layer == spec.layers[-1]]
        read = [index for chunk in own for piece in chunk.pieces for index in piece.indices or range(whole.shape[0])]
        assert sorted(read) == list(range(whole.shape[0])), spec.path
        assert sum(chunk.new_weights for chunk in own) == np.prod(whole.shape)


def test_a_shard_that_shrinks_after_its_header_was_read_is_named(tmp_path):
    write(tmp_path)
    setup, source, _ = open_checkpoint(tmp_path, 1, "bfloat16", True, "xla")
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated: it ends inside embed\.weight"):
        assemble([next(weight_specs(setup.config))], source, setup.mesh, setup.dtype)
