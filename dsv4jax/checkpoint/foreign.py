"""Names the formats of other quantisers, so that a checkpoint in one of them is refused as what it is."""

from collections.abc import Iterable, Mapping
from typing import Any

_READABLE = (
    "dsv4jax reads floats, FP8 with a scale per 128 x 128 block, 32 x 32 block or matrix, MXFP4 and NVFP4, "
    "as DeepSeek, ModelOpt and compressed-tensors store them"
)
_BY_QUANT_METHOD = {
    "gptq": "GPTQ",
    "awq": "AWQ",
    "auto-round": "AutoRound",
    "auto_round": "AutoRound",
    "intel/auto-round": "AutoRound",
    "quark": "Quark",
    "mlx": "MLX",
    "bitsandbytes": "bitsandbytes",
    "exl2": "EXL2",
    "exl3": "EXL3",
    "hqq": "HQQ",
}
_BY_TENSOR_SUFFIX = {
    "qweight": "GPTQ, AWQ or AutoRound",
    "biases": "MLX",
    "scales": "MLX",
    "weight_shape": "compressed-tensors integer",
    "absmax": "bitsandbytes",
    "trellis": "EXL3",
}
_COMPRESSED_TENSORS_INTEGERS = ("pack-quantized", "int-quantized", "marlin-24")


def refusal(format: str) -> ValueError:
    """Returns the error for a checkpoint in a format that cannot be loaded."""
    return ValueError(f"the checkpoint is in the {format} format, which cannot be loaded: {_READABLE}")


def refuse_foreign_config(raw: Mapping[str, Any]) -> None:
    """Raises if a parsed config.json announces an unreadable format. This spares the download of its weights."""
    scheme = _scheme(raw)
    method = str(scheme.get("quant_method")).lower()
    if method in _BY_QUANT_METHOD:
        raise refusal(_BY_QUANT_METHOD[method])
    if isinstance(raw.get("quantization"), Mapping) and "bits" in raw["quantization"]:
        raise refusal("MLX")
    if method == "compressed-tensors" and scheme.get("format") in _COMPRESSED_TENSORS_INTEGERS:
        raise refusal(f"compressed-tensors {scheme['format']}")
    if scheme.get("transform_config"):  # its tensors look ordinary, but need a rotation of the activations
        raise refusal(f"{method} with a transform_config")


def explain(error: ValueError, raw: Mapping[str, Any], tensor_names: Iterable[str]) -> ValueError:
    """Returns the error for tensors that do not fit the model, with their quantiser's name if they have another's."""
    suffixes = {name.rpartition(".")[2] for name in tensor_names}
    for suffix, format in _BY_TENSOR_SUFFIX.items():
        if suffix in suffixes:
            return ValueError(f"{refusal(format)}. It has .{suffix} tensors")
    scheme = _scheme(raw)
    method = scheme.get("quant_method")
    blocks = scheme.get("weight_block_size") or [128, 128]
    if method not in (None, "fp8"):
        return ValueError(f"{error}. The checkpoint is in a {method} format, and {_READABLE}")
    if blocks not in ([128, 128], [32, 32]):
        return ValueError(f"{error}. The checkpoint's weight_block_size is {blocks}, and {_READABLE}")
    if "weight_scale" in suffixes and "weight_scale_2" not in suffixes:
        return ValueError(f"{error}. The checkpoint has the tensors of compressed-tensors or Quark, and {_READABLE}")
    return error


def _scheme(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    scheme = raw.get("quantization_config") or raw.get("compression_config")
    return scheme if isinstance(scheme, Mapping) else {}
