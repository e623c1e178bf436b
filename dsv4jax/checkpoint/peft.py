"""Reads and writes PEFT's two files of a LoRA adapter. It knows nothing of the model."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float32

from dsv4jax.checkpoint.adapter_names import is_router
from dsv4jax.checkpoint.folder import Folder, refuse_taken, write_file, write_json
from dsv4jax.checkpoint.metadata import ADAPTER_CONFIG
from dsv4jax.checkpoint.safetensors import read_json, refuse_lfs_pointer

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_FLOATS = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16}
# With any of these set, the adapter computes something other than `weight + scale * B @ A`.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other initialisations also change the base weights


class Factors(NamedTuple):
    """One module's adapter, which adds `scale * b @ a` to its matrix."""

    a: Float32[np.ndarray, "rank inputs"]
    b: Float32[np.ndarray, "outputs rank"]
    scale: float


def write(folder: Folder, modules: Mapping[str, Factors]) -> None:
    """Writes the adapters of these modules into a new folder. After an error, neither file stays."""
    tensors = {}
    ranks = {}
    alphas = {}
    for module, factors in modules.items():
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = np.ascontiguousarray(factors.a)
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = np.ascontiguousarray(factors.b)
        ranks[module] = len(factors.a)
        alpha = float(np.float32(factors.scale * ranks[module]))
        alphas[module] = int(alpha) if alpha.is_integer() else alpha
    usual = min(ranks, key=ranks.__getitem__)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": ranks[usual],
        "lora_alpha": alphas[usual],
        "target_modules": [module for module in modules if not is_router(module)],
        "target_parameters": [f"{module}.weight" for module in modules if is_router(module)] or None,
        "rank_pattern": {_pattern(module): rank for module, rank in ranks.items() if rank != ranks[usual]},
        "alpha_pattern": {_pattern(module): alpha for module, alpha in alphas.items() if alpha != alphas[usual]},
    }
    refuse_taken(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / ADAPTER_WEIGHTS, safetensors.numpy.save(tensors, metadata={"format": "pt"}))
    try:
        write_json(folder / ADAPTER_CONFIG, config)  # last, so that half an adapter does not load
    except OSError:
        with contextlib.suppress(OSError):  # the first error is the one to report
            (folder / ADAPTER_WEIGHTS).unlink()
        raise


def read(folder: Folder) -> dict[str, Factors]:
    """Returns each module's adapter, or refuses a folder that holds anything but plain LoRA."""
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).exists():
            raise FileNotFoundError(f"{folder} has no {name}, so it is not an adapter that PEFT saved as safetensors")
    config = read_json(folder / ADAPTER_CONFIG)
    _refuse_variants(config, folder / ADAPTER_CONFIG)

    file = folder / ADAPTER_WEIGHTS
    found: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in _read_tensors(file).items():
        factor = _FACTOR.fullmatch(name.removeprefix(_PREFIX))
        if factor is None:
            raise ValueError(f"{file} has {name}, which is not the lora_A or lora_B of a matrix")
        if not np.isfinite(tensor).all():
            raise ValueError(f"{name} in {file} holds NaN or an infinite number")
        found.setdefault(factor[1], {})[factor[2]] = tensor
    modules = {}
    for module, pair in found.items():
        shapes = {f"lora_{letter}": tensor.shape for letter, tensor in pair.items()}
        if [tensor.ndim for tensor in pair.values()] != [2, 2] or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise ValueError(f"{module} in {file} needs a lora_A and a lora_B of one rank, and has {shapes}")
        scale = _scale(config, module, rank=len(pair["A"]), file=folder / ADAPTER_CONFIG)
        modules[module] = Factors(pair["A"], pair["B"], scale)
    return modules


def _pattern(module: str) -> str:
    """Returns the key under which PEFT looks up a module's own rank and alpha."""
    return f"{module}.weight" if is_router(module) else module


def _refuse_variants(config: Mapping[str, Any], file: Folder) -> None:
    departures = [name for name in _VARIANTS if config.get(name)]
    if config.get("peft_type") != "LORA":
        departures.append("peft_type")
    if config.get("bias", "none") != "none":
        departures.append("bias")
    if config.get("init_lora_weights", True) not in _KEEPS_BASE:
        departures.append("init_lora_weights")
    if departures:
        raise ValueError(f"{file} has {departures[0]}={config.get(departures[0])!r}, and only plain LoRA is supported")


def _read_tensors(file: Folder) -> dict[str, np.ndarray]:
    refuse_lfs_pointer(file)
    try:
        stored = safetensors.deserialize(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} cannot be read: {error}") from None
    tensors = {}
    for name, tensor in stored:
        if name.endswith("lm_head.base_layer.weight"):  # PEFT stores the frozen head beside its adapter
            continue
        if tensor["dtype"] not in _FLOATS:
            raise ValueError(f"{name} in {file} is {tensor['dtype']}, and must be one of {', '.join(_FLOATS)}")
        values = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]])
        tensors[name] = values.reshape(tensor["shape"]).astype(np.float32)
    return tensors


def _scale(config: Mapping[str, Any], module: str, *, rank: int, file: Folder) -> float:
    patterns = config.get("alpha_pattern") or {}
    try:
        own = [alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", _pattern(module))]
    except (re.error, AttributeError) as error:
        raise ValueError(f"alpha_pattern in {file} must map regular expressions to numbers: {error}") from None
    alpha = own[0] if own else config.get("lora_alpha")
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise ValueError(f"{file} gives {module} the lora_alpha {alpha!r}, which must be a positive number")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
