"""A small model's gradients on the kernels, against those of the XLA reference.

Run as a module, it is one of several ranks: `python -m tests.support.gradients MESH COORDINATOR RANK FILE`.
"""

import math
import operator
import sys

import jax
import numpy as np
from flax import nnx

import dsv4jax
from bench.gradient_options import GRADIENT_OPTIONS
from dsv4jax.checkpoint.load import make_context
from dsv4jax.model.lora import Adapter, with_adapters
from dsv4jax.parallel.mesh import partition_specs, put
from tests.support import replay

SMALL = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_attention_heads": 16,
    "q_lora_rank": 128,
    "o_groups": 4,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_topk": 16,
    "n_routed_experts": 16,
    "moe_intermediate_size": 128,
}
LAYERS = {
    "flash": {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1},
    # The second layer has Engram, and reads the entries and the selection of the first.
    "flash-4.1": {
        "num_hidden_layers": 2,
        "compress_ratios": [2, 2],
        "kv_source_layer_ids": [0],
        "index_source_layer_ids": [0],
        "candidate_source_layer_id": None,
        "engram_layer_ids": [1],
        "engram_num_embeddings": [101 + 103],
        "engram_vocab_size": 100,
        "engram_max_ngram_size": 3,
        "engram_n_heads": 1,
        "engram_head_dim": 64,
    },
}
TARGETS = ["attn.wq_a_wkv", "attn.wq_b", "attn.wo_a", "attn.wo_b", "ffn.w13", "ffn.w2", "ffn.shared_w13"]
# Of each weight's gradient, against float32. Rounding to bf16 gives about 0.01, on the XLA backend too.
TOLERANCE = 0.03


def small_model(name, **changes):
    """Packed weights on the CPU, with adapters that have been trained a little."""
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu):
        overrides = SMALL | LAYERS[name] | changes
        model = dsv4jax.load(name, jax.sharding.Mesh([cpu], "expert"), random_weights=True, config_overrides=overrides)
        if name == "flash":
            _keep_streams_apart(model)
        rng = np.random.default_rng(0)
        adapters = {}
        for path in TARGETS:
            *leading, outputs, inputs = operator.attrgetter(path)(model).stack.shape
            a, b = (rng.normal(0, 0.05, (*leading, *sides)) for sides in ((4, inputs), (outputs, 4)))
            adapters[path] = Adapter(a, b, alpha=4.0)
        return with_adapters(model, adapters)


def _keep_streams_apart(model):
    """V4's head learns its read weights from the differences between the streams, which random mixing makes small."""
    for connection, writes in ((model.hc_attn, [2, 2, -2, -2]), (model.hc_ffn, [2, -2, 2, -2])):
        connection.base[...] += np.concatenate([np.zeros(4), writes, 3 * np.eye(4).ravel()], dtype=np.float32)


def moved(model, mesh, backend, dtype="bfloat16"):
    """Returns a model with the same weights on other devices, with other kernels, or in float32."""
    setup = make_context(model.config, mesh, dtype, True, backend)

    def move(leaf, spec):
        values = np.asarray(leaf, setup.dtype if leaf.dtype == model.setup.dtype else leaf.dtype)
        return put(values, jax.NamedSharding(setup.mesh, spec))

    copy = jax.tree.map(move, model, partition_specs(model))
    for _, module in nnx.iter_modules(copy):
        if hasattr(module, "setup"):
            module.setup = setup
    return copy


def exact(model):
    """Returns the reference: the same weights on the XLA backend, in float32."""
    return moved(model, model.setup.mesh, "xla", "float32")


def batch(config, rows, length):
    """Packed rows with padding, and fixed choices, since one that flipped would change the gradients."""
    rng = np.random.default_rng(0)
    layers = (rows, length, config.num_hidden_layers, config.n_routed_experts)
    indexers = (rows, length, sum(spec.has_indexer for spec in config.layers), length // 4)
    return {
        "tokens": rng.integers(config.vocab_size, size=(rows, length)),
        "lengths": np.array([[length - 9 - row, 7] for row in range(rows)]),
        "experts": rng.random(layers).argsort()[..., : config.num_experts_per_tok],
        "selections": rng.random(indexers).argsort()[..., : config.index_topk],
    }


def gradient_program(model, inputs, *, scores=False):
    """Returns a program and its arguments. With `scores`, the loss includes the indexers'."""
    graph, params, frozen = nnx.split(model, nnx.Param, ...)

    def loss(params, frozen):
        out = nnx.merge(graph, params, frozen)(
            **inputs, return_logprobs=True, return_scores=scores, kernel_gradients=True
        )
        indexer_loss = ((out.index_scores - out.attention_weights) ** 2).mean() if scores else 0
        return indexer_loss - out.logprobs.mean()

    everywhere = jax.NamedSharding(model.setup.mesh, jax.P())
    options = GRADIENT_OPTIONS if model.setup.on_gpu else {"xla_backend_optimization_level": 0}
    return jax.jit(jax.grad(loss), out_shardings=everywhere, compiler_options=options), (params, frozen)


def by_path(grads):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf, np.float64)
        for path, leaf in jax.tree.leaves_with_path(grads)
    }


def gradients(model, inputs, *, scores=False):
    """Returns the gradient of each float weight by its path."""
    program, arguments = gradient_program(model, inputs, scores=scores)
    return by_path(program(*arguments))


def relative_errors(got, expected):
    """Returns each weight's relative error, largest first. A gradient that should be zero must be.

    A hyper-connection's base and scale have few numbers, each a sum over the tokens that may cancel by chance. The
    gradient of its `fn` has the same terms times normalised streams, and so gives the size of a sum that does not.
    """
    errors = {}
    for path, one in expected.items():
        size = max(np.linalg.norm(one), 1e-30)
        if path.endswith((".base.value", ".scale.value")):
            base, fn = (expected[f"{path.partition('.')[0]}.{name}.value"] for name in ("base", "fn"))
            size = max(size, np.linalg.norm(base), np.linalg.norm(fn) / math.sqrt(fn.shape[-1]))
        errors[path] = round(float(np.nan_to_num(np.linalg.norm(got[path] - one) / size, nan=np.inf)), 4)
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def assert_close(got, expected):
    errors = relative_errors(got, expected)
    worst = dict([*errors.items()][:6])
    print(f"{len(errors)} gradients, with a median error of {np.median([*errors.values()]):.4f}; the worst: {worst}")
    assert max(errors.values()) < TOLERANCE, errors


def one_layer_gradients(place, rows=8, length=64, **changes):
    """Returns the gradients of `place(model)`. A tape fits only one mesh, so the layer has a window of fixed keys.

    The experts are not replayed, so the router packs the exchange's rows. It routes by hash, which no rounding flips.
    """
    model = small_model("flash", num_hidden_layers=1, compress_ratios=[0], num_hash_layers=1, **changes)
    inputs = batch(model.config, rows, length)
    del inputs["experts"]
    with replay.fixed_keys():
        return gradients(place(model), inputs)


def run_rank(mesh, coordinator, rank, file):
    """Rank 0 saves the mesh's gradients."""
    ranks = math.prod(map(int, mesh.split("x")))
    jax.distributed.initialize(coordinator, ranks, rank, cluster_detection_method="deactivate")
    got = one_layer_gradients(lambda model: moved(model, mesh, "auto"))
    if rank == 0:
        np.savez(file, **got)


if __name__ == "__main__":
    run_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
