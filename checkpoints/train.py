"""Trains nano and exports it.

python -m checkpoints.train --output run
"""

import dataclasses
import multiprocessing
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags
from flax import nnx
from jax.typing import ArrayLike
from tokenizers import Tokenizer

import dsv4jax
from checkpoints import text
from checkpoints.forward import Tokens, both_passes, logits_of
from checkpoints.nano import CONFIG, new_model
from dsv4jax.checkpoint.folder import refuse_taken
from dsv4jax.cli.command import command, run
from dsv4jax.model.model import Model

_OUTPUT = flags.DEFINE_string("output", None, "A folder that is new or empty, for `nano` and `bf16`.", required=True)
_STEPS = flags.DEFINE_integer("steps", 3000, "How many steps to train for.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Rows in a step.", lower_bound=1)
_ROWS = flags.DEFINE_integer("rows", 65536, "Rows of data to generate.", lower_bound=1)
_LEARNING_RATE = flags.DEFINE_float("learning_rate", 4e-3, "The peak learning rate.", lower_bound=0)
_START_FROM = flags.DEFINE_string("start_from", None, "The `bf16` folder of an earlier run, to go on from.")
_SELECT_FROM = flags.DEFINE_float(
    "select_from", 0.6, "Until this share of the run, attention reads every entry, for the indexer to learn from."
)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the order of the data.", lower_bound=0)

LENGTH = 1024
MAX_BYTES = 12_000_000
_LOSS_WEIGHTS = {"next": 1.0, "mtp": 0.3, "indexer": 0.1, "aim": 0.1, "recall": 0.1}
_BIAS_STEP = 1e-3
_ROWS_PER_JOB = 1024


def _optimizer(params: nnx.State) -> optax.GradientTransformation:
    """Returns an optimiser of the leaves: Muon for the layers' matrices, as V4 was trained, and Adam for the rest."""
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(params)]
    hidden = [".weight." in path and not re.search(r"\b(head|gate)\.", path) for path in paths]
    axes = [
        optax.contrib.MuonDimensionNumbers(leaf.ndim - 1, leaf.ndim - 2) if is_hidden else None
        for leaf, is_hidden in zip(jax.tree.leaves(params), hidden, strict=True)
    ]
    muon = optax.contrib.muon(1.0, adam_b2=0.95, muon_weight_dimension_numbers=axes, consistent_rms=0.2)
    return optax.chain(optax.clip_by_global_norm(1), muon)


@jax.jit
def _step(
    nano: Model, moments: optax.OptState, rows: text.Rows, *, rate: float, select: bool
) -> tuple[Model, optax.OptState, dict[str, jax.Array]]:
    graph, params, tables = nnx.split(nano, nnx.Param, ...)  # type: ignore[misc]
    tokens = Tokens(
        ids=jnp.asarray(rows.tokens),
        positions=jnp.asarray(rows.positions),
        sources=jnp.asarray(rows.sources),
        select=jnp.asarray(select),
    )

    def mean(per_token: jax.Array, counted: ArrayLike) -> jax.Array:
        return jnp.where(jnp.ravel(counted), per_token.ravel(), 0).sum() / jnp.maximum(jnp.sum(counted), 1)

    def loss(params: nnx.State) -> tuple[jax.Array, tuple[dict[str, jax.Array], list[jax.Array]]]:
        nano = nnx.merge(graph, params, tables)
        main, mtp = both_passes(nano, tokens, jnp.bfloat16 if nano.setup.on_gpu else jnp.float32)

        def cross_entropy(hidden: jax.Array, tokens_ahead: int) -> jax.Array:
            labels = jnp.roll(rows.tokens, -tokens_ahead, 1).ravel()
            return optax.softmax_cross_entropy_with_integer_labels(nano.logits(hidden), labels)

        next_loss = cross_entropy(main.residual.branch, tokens_ahead=1)
        mtp_loss = cross_entropy(mtp.residual.branch, tokens_ahead=2)
        replying = jnp.roll(rows.replies, -1, 1)
        recalling = rows.sources >= 0
        losses = {
            "next": mean(next_loss, replying),
            "mtp": mean(mtp_loss, jnp.roll(rows.replies, -2, 1)),
            "indexer": mean(main.sparse_losses[0], recalling),
            "aim": mean(main.sparse_losses[1], recalling),
            "recall": mean(next_loss, recalling),
        }
        total = jnp.stack([weight * losses[name] for name, weight in _LOSS_WEIGHTS.items()]).sum()
        return total, (losses, [main.expert_load, mtp.expert_load])

    grads, (losses, loads) = jax.grad(loss, has_aux=True)(params)
    leaves, structure = jax.tree.flatten(params)
    updates, moments = _optimizer(params).update(jax.tree.leaves(grads), moments, leaves)
    params = jax.tree.unflatten(structure, [p + rate * u for p, u in zip(leaves, updates, strict=True)])
    nano = nnx.merge(graph, params, tables)
    assert nano.drafter is not None
    for ffn, load in zip((nano.ffn, nano.drafter.ffn), loads, strict=True):  # V4 balances by the bias, with no loss
        learned = load[ffn.setup.config.num_hash_layers :]
        ffn.bias[...] += _BIAS_STEP * jnp.sign(learned.mean() - learned)
    return nano, moments, losses


def _generate(tokenizer: Tokenizer, count: int) -> text.Rows:
    jobs = [(tokenizer, min(_ROWS_PER_JOB, count - first), LENGTH, first) for first in range(0, count, _ROWS_PER_JOB)]
    with multiprocessing.get_context("spawn").Pool(min(len(jobs), os.cpu_count() or 1)) as pool:
        return text.Rows(*map(np.concatenate, zip(*pool.starmap(text.make_rows, jobs), strict=True)))


def _train(nano: Model, rows: text.Rows) -> Model:
    rng = np.random.default_rng(_SEED.value)
    params = nnx.state(nano, nnx.Param)
    steps = _STEPS.value
    moments = jax.jit(_optimizer(params).init)(jax.tree.leaves(params))
    recent: list[dict[str, jax.Array]] = []
    for step in range(1, steps + 1):
        done = (step - 1) / steps
        # Warm up, hold, and fall to zero over the last 30%.
        rate = _LEARNING_RATE.value * min(step / min(100, steps), 1, (1 - done) / 0.3)
        picked = rng.integers(len(rows.tokens), size=_BATCH_SIZE.value)
        batch = text.Rows(*(array[picked] for array in rows))
        nano, moments, losses = _step(nano, moments, batch, rate=rate, select=done >= _SELECT_FROM.value)
        recent.append(losses)
        # Reading an older step's loss leaves the device a step to work on.
        if not np.isfinite(float(recent[-2:][0]["next"])):
            raise ValueError(f"the loss is not finite at step {step}; lower --learning_rate")
        if step in (1, steps) or step % 50 == 0:
            means = jax.tree.map(lambda *values: np.mean(values), *jax.device_get(recent))
            print(f"step {step} of {steps}:", *(f"{name} {loss:.4f}" for name, loss in means.items()), flush=True)
            recent.clear()
    return nano


def _export(nano: Model, folder: Path) -> None:
    """Saves the model quantised and dense. The weights are rounded first, so that the dense copy is in bf16."""
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(x.dtype), nnx.state(nano, nnx.Param))
    nnx.update(nano, rounded)
    nano.setup = dataclasses.replace(nano.setup, dtype=jnp.dtype(jnp.bfloat16))
    dsv4jax.save(nano, folder / "nano", "safetensors", weight_format="mxfp4")
    dsv4jax.save(nano, folder / "bf16", "safetensors")


def _check_export(folder: Path, rows: text.Rows) -> None:
    """Runs the longest conversation that starts a row through the library and through the recipe's own pass."""
    size = sum(file.stat().st_size for file in folder.iterdir())
    length = int((rows.positions == np.arange(LENGTH)).sum(1).max())
    ids = rows.tokens[rows.positions[:, length - 1].argmax(), None]
    model = dsv4jax.load(folder, dtype="float32", quantize_cache=False, backend="xla", weight_format="dense")
    with jax.default_matmul_precision("highest"):
        expected = model(ids[:, :length]).logits[0]
        got = jax.jit(logits_of)(model, ids)[:length]
    error = float(jnp.median(jnp.linalg.norm(got - expected, axis=1) / jnp.linalg.norm(expected, axis=1)))
    print(f"{folder}: {size / 1e6:.2f} MB. On {length} tokens, the two passes differ by a median of {error:.1e}")
    if size > MAX_BYTES or not error < 1e-4:
        raise ValueError(f"the export must be under {MAX_BYTES / 1e6:g} MB, and the passes within 1e-4")


@command
def main() -> None:
    """Trains, exports, and checks the export."""
    folder = Path(_OUTPUT.value)
    refuse_taken(folder)
    if _START_FROM.value:
        nano = dsv4jax.load(_START_FROM.value, dtype="float32", backend="xla", weight_format="dense", drafter=True)
    else:
        nano = new_model(_SEED.value)
    nano.tokenizer = nano.tokenizer or text.train_tokenizer(CONFIG.vocab_size)
    rows = _generate(nano.tokenizer, _ROWS.value)
    _export(_train(nano, rows), folder)
    _check_export(folder / "nano", rows)


if __name__ == "__main__":
    run(main)
