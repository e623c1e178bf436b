"""The flags that choose a model and size its engine, and the functions that build both from them.

Bad input raises `ValueError` or `OSError`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
from pathlib import Path
from typing import Any

from absl import flags
from etils import epy

import dsv4jax
from dsv4jax.parallel import DEFAULT_EXCHANGE

# These take seconds to import. A command shows its help, refuses a misspelt flag and handles signals before that.
with epy.lazy_imports():
    import jax
    import tokenizers

    from dsv4jax import config as configs
    from dsv4jax.checkpoint import encoder, hub, load, metadata, peft
    from dsv4jax.engine import contract
    from dsv4jax.engine.runner import sizing
    from dsv4jax.parallel import hosts, mesh
    from pallas_kernels import backend as backends
    from pallas_kernels import tuning

logger = logging.getLogger(__name__)

_CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()

# The model.
MODEL = flags.DEFINE_string("model", "nano", "A checkpoint folder, a Hugging Face id, or `nano`, the bundled model.")
REVISION = flags.DEFINE_string("revision", None, "The branch, tag or commit of a Hugging Face id.")
ADAPTER = flags.DEFINE_string("adapter", None, "A folder with a LoRA adapter in PEFT's files, for every request.")
TOKENIZER = flags.DEFINE_string("tokenizer", None, "A tokenizer.json to use instead of the checkpoint's.")
CHAT_ENCODER = flags.DEFINE_enum(
    "chat_encoder", "auto", ["auto", "first", "0731"], "Which of V4's prompt formats to use; auto asks the checkpoint."
)
CONFIG_OVERRIDES = flags.DEFINE_string("config_overrides", None, "A JSON object of config.json fields to replace.")
RANDOM_WEIGHTS = flags.DEFINE_bool("random_weights", False, "Read only the config, and make seeded random weights.")
DTYPE = flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float32"], "The type of the activations.")
ACTIVATIONS = flags.DEFINE_enum(
    "activations",
    "auto",
    ["auto", "bf16", "fp8"],
    "fp8 rounds the inputs of quantised matrices, for a faster prefill. auto is fp8 on Hopper.",
)
QUANTIZE_CACHE = flags.DEFINE_bool("quantize_cache", True, "Keep an FP8 KV cache and FP4 indexer keys, as released.")

# Devices and hosts.
MESH = flags.DEFINE_string("mesh", "1", "Devices: 8, or expert x tensor as in 2x4. With no GPU they are simulated.")
EXCHANGE = flags.DEFINE_enum(
    "exchange",
    DEFAULT_EXCHANGE,
    ["all_gather", "ring", "pulled"],
    "How tokens travel to their experts and back. `dsv4jax check` says which form is fastest on a node.",
)
ENGRAM_TABLES = flags.DEFINE_enum(
    "engram_tables",
    "auto",
    ["auto", "devices", "host"],
    "Where V4.1's Engram tables go. auto splits them over the devices if those have room, and else uses host memory.",
)
HOSTS = flags.DEFINE_integer("hosts", 1, "How many processes share the mesh, for serve and check.", lower_bound=1)
HOST_INDEX = flags.DEFINE_integer("host_index", None, "Which of the --hosts this is. Host 0 takes the requests.")
COORDINATOR = flags.DEFINE_string("coordinator", None, "With --hosts: host 0's address and a free port, as host:port.")
HOST_TIMEOUT_S = flags.DEFINE_integer(
    "host_timeout_s", 20, "A host that was ready, and is then silent this long, is lost.", lower_bound=2
)
GPU_MEMORY_UTILIZATION = flags.DEFINE_float(
    "gpu_memory_utilization",
    None,
    "The share of each GPU's memory to use. The default is $XLA_PYTHON_CLIENT_MEM_FRACTION, or else 0.92.",
    lower_bound=0.01,
    upper_bound=1,
)

# Kernels and compilation.
BACKEND = flags.DEFINE_enum("backend", "auto", ["auto", "pallas", "triton", "xla"], "Which kernels to run.")
NATIVE_FP4 = flags.DEFINE_bool("native_fp4", False, "On Blackwell, use block-scaled FP4 with --activations fp8.")
TUNING_TABLE = flags.DEFINE_string("tuning_table", None, "Kernel configs from bench.tune, to go before those shipped.")
GRAPH_COLLECTIVES = flags.DEFINE_bool("graph_collectives", True, "Capture the collectives in the step's CUDA graphs.")
COMPILATION_CACHE_DIR = flags.DEFINE_string(
    "compilation_cache_dir", str(_CACHE_HOME / "dsv4jax"), "Where compiled programs are kept; empty for nowhere."
)

# The scheduler and the KV cache.
MAX_BATCH_SIZE = flags.DEFINE_integer("max_batch_size", None, "The most sequences that run at once.", lower_bound=1)
MAX_CONTEXT = flags.DEFINE_integer("max_context", None, "The most tokens of prompt and output together.", lower_bound=1)
CHUNK_SIZE = flags.DEFINE_integer("chunk_size", None, "The most tokens in one step, on each DP rank.", lower_bound=1)
TOKEN_BUCKETS = flags.DEFINE_list(
    "token_buckets", None, "The sizes that steps are padded to, beside --chunk_size. Fewer sizes compile sooner."
)
CONTEXT_PARALLEL = flags.DEFINE_bool("context_parallel", None, "Split a prompt's prefill over the DP ranks.")
MAX_PREFILL_DELAY_MS = flags.DEFINE_float(
    "max_prefill_delay_ms", None, "How long prefill may delay a running request's next token.", lower_bound=0.001
)
CACHE_TOKENS = flags.DEFINE_integer("cache_tokens", None, "Tokens in the KV cache of each DP rank.", lower_bound=1)
HOST_CACHE_GB = flags.DEFINE_float(
    "host_cache_gb", None, "Host memory for what the DP ranks evict from the prefix cache.", lower_bound=0
)
MAX_QUEUE = flags.DEFINE_integer("max_queue", 4096, "The most sequences that may wait for a slot.", lower_bound=1)
STEP_TIMEOUT_S = flags.DEFINE_float("step_timeout_s", 120, "A longer step fails the engine.", lower_bound=0.001)
PREFIX_CACHE = flags.DEFINE_bool("prefix_cache", True, "Reuse the KV cache of prompts that begin alike.")
PREFILL_SKIPPING = flags.DEFINE_bool(
    "prefill_skipping", True, "Run V4.1's upper layers only where a prompt needs them."
)
DRAFT_TOKENS = flags.DEFINE_integer(
    "draft_tokens",
    None,
    "The most draft tokens to verify in a step; 0 for none. The default is 3 for MTP, and the block size for DSpark.",
    lower_bound=0,
)

# Expert placement.
ADMISSION = flags.DEFINE_enum("admission", "arrival", ["arrival", "routing"], "The order in which requests start.")
SPARE_EXPERTS = flags.DEFINE_integer(
    "spare_experts", 0, "Extra expert slots on each device, for replicas of busy experts.", lower_bound=0
)
PLACEMENT = flags.DEFINE_string("placement", None, "A file that says which device holds which experts.")

_MTP_DRAFT_TOKENS = 3
_DRAFTER_FIELD = "num_nextn_predict_layers"


def revision_from_flags() -> str | None:
    """Returns the commit of a Hugging Face `--model`, or None for any other. It is resolved once in a command."""
    return _resolve_once(MODEL.value, REVISION.value)


@functools.cache
def _resolve_once(source: str, revision: str | None) -> str | None:
    commit = hub.resolve_revision(source, revision)
    if commit is not None:
        logger.info("Using commit %s of %s", commit, source)
    return commit


def overrides_from_flags() -> dict[str, Any] | None:
    """Returns the fields of `--config_overrides`, or None without that flag."""
    if CONFIG_OVERRIDES.value is None:
        return None
    try:
        overrides = json.loads(CONFIG_OVERRIDES.value)
    except ValueError as error:
        raise ValueError(f"--config_overrides is not valid JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise ValueError("--config_overrides must be a JSON object")
    return overrides


def config_from_flags() -> configs.Config:
    """Returns the config of `--model`, which may be a preset, with `--config_overrides` applied. It reads no weight."""
    overrides = overrides_from_flags() or {}
    if "num_hidden_layers" in overrides and not DRAFT_TOKENS.value:
        overrides = {_DRAFTER_FIELD: 0, **overrides}  # as in `load`: the drafter may read layers that were cut
    source = MODEL.value
    if source in configs.PRESETS and (RANDOM_WEIGHTS.value or not Path(source).is_dir()):
        config = configs.PRESETS[source]
    else:
        config = metadata.read_config(source, revision=revision_from_flags())
    return config.override(overrides) if overrides else config


def chat_encoder_from_flags() -> configs.Encoder:
    """Returns the release whose encoder writes the prompts."""
    if CHAT_ENCODER.value == "auto":
        return encoder.detect_encoder(MODEL.value, revision_from_flags())
    return "0731" if CHAT_ENCODER.value == "0731" else "first"


@functools.cache
def start_from_flags() -> backends.Backend:
    """Starts JAX, connects the hosts and chooses the kernels. Call it before anything else uses a device."""
    devices = math.prod(mesh.parse_mesh(MESH.value))
    several_hosts = HOSTS.value > 1
    if devices % HOSTS.value:
        raise ValueError(f"--mesh {MESH.value} cannot be divided among {HOSTS.value} hosts")
    if several_hosts != (COORDINATOR.value is not None) or several_hosts != (HOST_INDEX.value is not None):
        raise ValueError("--hosts above 1, --host_index and --coordinator go together")
    _configure_jax(local_devices=devices // HOSTS.value)
    if TUNING_TABLE.value:
        tuning.load(Path(TUNING_TABLE.value))  # so that a bad one is refused before the weights are read
    if several_hosts:
        _connect_hosts(devices)
    if jax.default_backend() == "cpu":
        logger.warning("No GPU found: running on %d simulated CPU device(s)", devices)
    backend = backends.resolve(BACKEND.value)
    return dataclasses.replace(backend, tuning_table=TUNING_TABLE.value, native_fp4=NATIVE_FP4.value)


def _configure_jax(local_devices: int) -> None:
    # JAX refuses this once it has started, as in a program that calls a command's `main`. Its devices then stand.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", local_devices)  # has no bearing on GPUs
    # XLA tunes some programs on all hosts together, and would wait for a host that found them in its cache.
    if COMPILATION_CACHE_DIR.value and HOSTS.value == 1 and not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(Path(COMPILATION_CACHE_DIR.value) / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # The KV cache takes what JAX's allocator has left of its share of the GPU.
    # JAX has two names for that share, and refuses to start if both are set.
    if GPU_MEMORY_UTILIZATION.value is not None:
        os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_UTILIZATION.value)
    elif "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(sizing.MEMORY_SHARE))


def _connect_hosts(devices: int) -> None:
    commit = revision_from_flags()
    hosts.connect(
        str(COORDINATOR.value), count=HOSTS.value, index=HOST_INDEX.value or 0, timeout_s=HOST_TIMEOUT_S.value
    )
    if jax.device_count() != devices:
        raise ValueError(f"--mesh {MESH.value} must use all {jax.device_count()} devices of the {HOSTS.value} hosts")
    _refuse_different_commits(hosts.gather(commit or ""))


def _refuse_different_commits(commits: list[str]) -> None:
    """Raises if the branch moved between the hosts' starts. A host that reads a folder has no commit to compare."""
    if len(set(commits) - {""}) > 1:
        found = ", ".join(f"host {host} has {commit}" for host, commit in enumerate(commits) if commit)
        raise ValueError(f"the hosts resolved {MODEL.value} to different commits ({found}); give all one --revision")


def model_from_flags() -> dsv4jax.Model:
    """Loads the model, after refusing every flag that its config alone shows to be wrong."""
    overrides = overrides_from_flags()
    tokenizer = _read_tokenizer()
    if ADAPTER.value is not None:
        peft.read(Path(ADAPTER.value))  # so that a bad one is refused before the weights are read
    _check_against_config(config_from_flags(), tokenizer, start_from_flags())
    model = dsv4jax.load(
        MODEL.value,
        random_weights=RANDOM_WEIGHTS.value,
        config_overrides=overrides,
        drafter=None if DRAFT_TOKENS.value is None else DRAFT_TOKENS.value > 0,
        placement=PLACEMENT.value,
        revision=revision_from_flags(),
        engram_tables=ENGRAM_TABLES.value,
        **load_options_from_flags(),
    )
    if tokenizer is not None:
        model.tokenizer = tokenizer
    return model if ADAPTER.value is None else dsv4jax.load_adapter(model, Path(ADAPTER.value))


def activations_from_flags(backend: backends.Backend) -> str:
    """Settles `--activations auto`. Only the Hopper kernels are known to be quicker in FP8."""
    if ACTIVATIONS.value != "auto":
        return str(ACTIVATIONS.value)
    return "fp8" if backend.name == "pallas" and DTYPE.value == "bfloat16" else "bf16"


def load_options_from_flags() -> dict[str, Any]:
    """Returns the arguments of `load` that also hold for the checkpoints which a server loads later."""
    backend = start_from_flags()
    return {
        "mesh": MESH.value,
        "dtype": DTYPE.value,
        "activations": activations_from_flags(backend),
        "quantize_cache": QUANTIZE_CACHE.value,
        "backend": backend,
        "spare_experts": SPARE_EXPERTS.value,
        "exchange": EXCHANGE.value,
        "progress": True,
    }


def _check_against_config(
    config: configs.Config, tokenizer: tokenizers.Tokenizer | None, backend: backends.Backend
) -> None:
    if tokenizer is not None and tokenizer.get_vocab_size() > config.vocab_size:
        raise ValueError(f"--tokenizer has {tokenizer.get_vocab_size()} tokens, but the model only {config.vocab_size}")
    if config.is_v41 and CHAT_ENCODER.value != "auto":
        raise ValueError(f"--chat_encoder {CHAT_ENCODER.value} is one of V4's, and the model is DeepSeek-V4.1")
    if ADMISSION.value == "routing" and not config.num_hash_layers:
        raise ValueError("--admission routing needs a model with hash layers")
    draft_tokens = DRAFT_TOKENS.value or 0
    if RANDOM_WEIGHTS.value or not draft_tokens:  # random weights can supply a drafter that the config lacks
        config = config.override({_DRAFTER_FIELD: int(draft_tokens > 0)})
    context = load.make_context(config, MESH.value, DTYPE.value, QUANTIZE_CACHE.value, backend, exchange=EXCHANGE.value)
    # This is the engine's own sizing. The weights only take memory away, so what it refuses now can never fit.
    sizing.plan_limits(context, **_sizes(), draft_tokens=draft_tokens)


def _sizes() -> dict[str, Any]:
    buckets = TOKEN_BUCKETS.value or ()
    if not all(size.isdecimal() for size in buckets):
        raise ValueError(f"--token_buckets must be whole numbers, as in 16,256, not {','.join(buckets)}")
    return {
        "max_batch_size": MAX_BATCH_SIZE.value,
        "max_context": MAX_CONTEXT.value,
        "chunk_size": CHUNK_SIZE.value,
        "cache_tokens": CACHE_TOKENS.value,
        "token_buckets": [int(size) for size in buckets],
        "context_parallel": CONTEXT_PARALLEL.value,
    }


def engine_from_flags(model: dsv4jax.Model | None = None, **options: Any) -> dsv4jax.Engine:
    """Returns an engine that is neither warmed up nor started.

    Args:
        model: The model to serve. By default it is loaded as the flags say.
        **options: Further arguments of `Engine`.
    """
    if model is None:
        model = model_from_flags()
    draft_tokens = 0
    if model.config.drafter:
        draft_tokens = DRAFT_TOKENS.value or model.config.dspark_block_size or _MTP_DRAFT_TOKENS
        logger.info("Drafting up to %d tokens a step with %s", draft_tokens, type(model.drafter).__name__)
    return dsv4jax.Engine(
        model,
        **_sizes(),
        max_queue=MAX_QUEUE.value,
        step_timeout_s=STEP_TIMEOUT_S.value,
        prefix_cache=PREFIX_CACHE.value,
        prefill_skipping=PREFILL_SKIPPING.value,
        draft_tokens=draft_tokens,
        admission=ADMISSION.value,  # type: ignore[arg-type]
        graph_collectives=GRAPH_COLLECTIVES.value,
        max_prefill_delay_ms=MAX_PREFILL_DELAY_MS.value,
        host_cache_gb=HOST_CACHE_GB.value,
        **options,
    )


def limits_from_flags(model: dsv4jax.Model) -> contract.Limits:
    """Returns the limits of an engine for `model` that does not draft."""
    return sizing.plan_limits(model.setup, **_sizes())


def warm_up_from_flags(engine: dsv4jax.Engine) -> None:
    """Compiles every program of `engine`, or loads it from `--compilation_cache_dir`."""
    folder = COMPILATION_CACHE_DIR.value
    engine.warm_up(progress=True, cache_dir=Path(folder) / "programs" if folder else None)


def refuse_several_hosts() -> None:
    """Raises `ValueError` if `--hosts` is above 1."""
    if HOSTS.value > 1:
        raise ValueError("this command runs on one host; --hosts is for serve and check")


def _read_tokenizer() -> tokenizers.Tokenizer | None:
    if TOKENIZER.value is None:
        return None
    try:
        return tokenizers.Tokenizer.from_file(TOKENIZER.value)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"--tokenizer: cannot read {TOKENIZER.value}: {error}") from None
