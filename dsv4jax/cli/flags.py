"""The flags that choose a model and size its engine, shared by the commands."""

import dataclasses
import functools
import json
import logging
import math
import os
from pathlib import Path

import jax
import tokenizers
from absl import flags

import dsv4jax
from dsv4jax.checkpoint.load import PRESETS, read_config
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.engine.contract import Limits
from dsv4jax.engine.runner.sizing import MEMORY_SHARE, plan_limits
from dsv4jax.parallel import hosts
from dsv4jax.parallel.mesh import parse_mesh
from pallas_kernels import tuning
from pallas_kernels.backend import Backend, resolve

_log = logging.getLogger(__name__)

_CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()

MODEL = flags.DEFINE_string("model", "nano", "A checkpoint folder, a Hugging Face id, or `nano`, the bundled model.")
MESH = flags.DEFINE_string("mesh", "1", "Devices: 8, or expert x tensor as in 2x4. With no GPU they are simulated.")
HOSTS = flags.DEFINE_integer("hosts", 1, "Processes that share the mesh, for serve and check.", lower_bound=1)
HOST_INDEX = flags.DEFINE_integer("host_index", None, "Of this one among --hosts. Host 0 takes the requests.")
_COORDINATOR = flags.DEFINE_string(
    "coordinator", None, "With --hosts: host 0's address, and a free port, as host:port."
)
HOST_TIMEOUT_S = flags.DEFINE_integer("host_timeout_s", 20, "A host that is silent this long is lost.", lower_bound=2)
_DTYPE = flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float32"], "Type of the activations.")
_QUANTIZE_CACHE = flags.DEFINE_bool("quantize_cache", True, "Keep FP8 cache rows and FP4 indexer keys, as released.")
_BACKEND = flags.DEFINE_enum("backend", "auto", ["auto", "pallas", "triton", "xla"], "Which kernels to run.")
_TUNING_TABLE = flags.DEFINE_string("tuning_table", None, "Kernel configs from bench.tune, to go before those shipped.")
_RANDOM_WEIGHTS = flags.DEFINE_bool("random_weights", False, "Read only the config, and make seeded random weights.")
_CONFIG_OVERRIDES = flags.DEFINE_string("config_overrides", None, "A JSON object of config.json fields to replace.")
_TOKENIZER = flags.DEFINE_string("tokenizer", None, "A tokenizer.json to use instead of the checkpoint's.")
_COMPILATION_CACHE_DIR = flags.DEFINE_string(
    "compilation_cache_dir", str(_CACHE_HOME / "dsv4jax"), "Where compiled steps are kept; empty for nowhere."
)
_MAX_BATCH_SIZE = flags.DEFINE_integer("max_batch_size", None, "Most sequences that run at once.", lower_bound=1)
_MAX_CONTEXT = flags.DEFINE_integer("max_context", None, "Most tokens of prompt and output together.", lower_bound=1)
_CHUNK_SIZE = flags.DEFINE_integer("chunk_size", None, "Most tokens in one step, on each device.", lower_bound=1)
_CACHE_TOKENS = flags.DEFINE_integer("cache_tokens", None, "Size of the cache, in tokens.", lower_bound=1)
_MAX_QUEUE = flags.DEFINE_integer("max_queue", 4096, "Most sequences that may wait for a slot.", lower_bound=1)
_STEP_TIMEOUT_S = flags.DEFINE_float("step_timeout_s", 120, "A longer step fails the engine.", lower_bound=0.001)
_PREFIX_CACHE = flags.DEFINE_bool("prefix_cache", True, "Reuse the cache of prompts that begin alike.")
_DRAFT_TOKENS = flags.DEFINE_integer(
    "draft_tokens", None, "Most guesses to check a step; 0 for none. By default 3 for MTP and DSpark's block.", 0
)
_ADMISSION = flags.DEFINE_enum("admission", "arrival", ["arrival", "routing"], "The order in which requests start.")
_SPARE_EXPERTS = flags.DEFINE_integer("spare_experts", 0, "Places a device for copies of busy experts.", lower_bound=0)
PLACEMENT = flags.DEFINE_string("placement", None, "A file that says which device holds which experts.")

_MTP_DRAFT_TOKENS = 3


@functools.cache
def start_from_flags() -> Backend:
    """Starts JAX, so call it before anything else does. Bad input raises `ValueError` or `OSError`."""
    devices, count = math.prod(parse_mesh(MESH.value)), HOSTS.value
    if devices % count:
        raise ValueError(f"--mesh {MESH.value} cannot be divided among {count} hosts")
    if (count > 1) != (_COORDINATOR.value is not None) or (count > 1) != (HOST_INDEX.value is not None):
        raise ValueError("--hosts above 1, --host_index and --coordinator go together")
    jax.config.update("jax_num_cpu_devices", devices // count)  # has no bearing on GPUs
    # XLA tunes some programs on all hosts together, and would wait for one that found them in its cache.
    if _COMPILATION_CACHE_DIR.value and count == 1:
        jax.config.update("jax_compilation_cache_dir", str(Path(_COMPILATION_CACHE_DIR.value) / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # The cache pool takes what JAX's allocator has left, which by default is three quarters of the GPU.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_SHARE))
    if _TUNING_TABLE.value:
        tuning.load(Path(_TUNING_TABLE.value))  # so that a bad one is refused before the weights are read
    if _COORDINATOR.value is not None:
        # JAX aborts without a word to clients, so it waits longer than the server's own watch.
        hosts.connect(_COORDINATOR.value, count, HOST_INDEX.value or 0, 2 * HOST_TIMEOUT_S.value + 5)
        if jax.device_count() != devices:
            raise ValueError(f"--mesh {MESH.value} must use all {jax.device_count()} devices of the {count} hosts")
    if jax.default_backend() == "cpu":
        _log.warning("No GPU found: running on %d simulated CPU device(s)", devices)
    return dataclasses.replace(resolve(_BACKEND.value), tuning_table=_TUNING_TABLE.value)


def model_from_flags(one_rank_of: int | None = None) -> "dsv4jax.Model":
    overrides, tokenizer, backend = _read_overrides(), _read_tokenizer(), start_from_flags()
    if one_rank_of:
        config = PRESETS.get(MODEL.value) or read_config(MODEL.value)
        return one_rank(config.override({**(overrides or {}), "num_nextn_predict_layers": 0}), one_rank_of, backend)
    model = dsv4jax.load(
        MODEL.value,
        mesh=MESH.value,
        dtype=_DTYPE.value,
        quantize_cache=_QUANTIZE_CACHE.value,
        backend=backend,
        random_weights=_RANDOM_WEIGHTS.value,
        config_overrides=overrides,
        drafter=None if _DRAFT_TOKENS.value is None else _DRAFT_TOKENS.value > 0,
        spare_experts=_SPARE_EXPERTS.value,
        placement=PLACEMENT.value,
        progress=True,
    )
    if tokenizer is not None:
        if tokenizer.get_vocab_size() > model.config.vocab_size:
            sizes = f"{tokenizer.get_vocab_size()} tokens, but the model only {model.config.vocab_size}"
            raise ValueError(f"--tokenizer has {sizes}")
        model.tokenizer = tokenizer
    return model


def engine_from_flags(model: "dsv4jax.Model | None" = None) -> "dsv4jax.Engine":
    """An engine that is neither warmed up nor started, for `model` or else for the one that the flags name."""
    model = model_from_flags() if model is None else model
    drafts = 0
    if model.config.drafter:
        drafts = _DRAFT_TOKENS.value or model.config.dspark_block_size or _MTP_DRAFT_TOKENS
        _log.info("Drafting up to %d tokens a step with %s", drafts, type(model.drafter).__name__)
    return dsv4jax.Engine(
        model,
        max_batch_size=_MAX_BATCH_SIZE.value,
        max_context=_MAX_CONTEXT.value,
        chunk_size=_CHUNK_SIZE.value,
        cache_tokens=_CACHE_TOKENS.value,
        max_queue=_MAX_QUEUE.value,
        step_timeout_s=_STEP_TIMEOUT_S.value,
        prefix_cache=_PREFIX_CACHE.value,
        draft_tokens=drafts,
        admission=_ADMISSION.value,  # type: ignore[arg-type]
    )


def refuse_several_hosts() -> None:
    if HOSTS.value > 1:
        raise ValueError("this command runs on one host; --hosts is for serve and check")


def limits_from_flags(model: "dsv4jax.Model") -> Limits:
    """Of an engine that does not draft."""
    return plan_limits(model.setup, _MAX_BATCH_SIZE.value, _MAX_CONTEXT.value, _CHUNK_SIZE.value, _CACHE_TOKENS.value)


def warm_up_from_flags(engine: "dsv4jax.Engine") -> None:
    folder = _COMPILATION_CACHE_DIR.value
    engine.warm_up(progress=True, cache_dir=Path(folder) / "programs" if folder else None)


def _read_overrides() -> dict | None:
    if _CONFIG_OVERRIDES.value is None:
        return None
    try:
        overrides = json.loads(_CONFIG_OVERRIDES.value)
    except ValueError as error:
        raise ValueError(f"--config_overrides is not valid JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise ValueError("--config_overrides must be a JSON object")
    return overrides


def _read_tokenizer() -> tokenizers.Tokenizer | None:
    if _TOKENIZER.value is None:
        return None
    try:
        return tokenizers.Tokenizer.from_file(_TOKENIZER.value)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"--tokenizer: cannot read {_TOKENIZER.value}: {error}") from None
