"""Gives the tensors that transformers saves the names that they have in the release."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping

from dsv4jax.checkpoint.safetensors import Tensor

# Applied in order, each to the result of those before.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^(model\.|language_model\.)+": "",
        r"^lm_head\.": "head.",
        r"^embed_tokens\.": "embed.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.input_layernorm\.": ".attn_norm.",
        r"\.post_attention_layernorm\.": ".ffn_norm.",
        r"\.(attn|ffn)_hc\.": r".hc_\1_",
        r"\.self_attn\.": ".attn.",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.compressor\.indexer\.(?:scorer\.)?(q_b_proj|weights_proj)\.": r".indexer.\1.",
        r"\.compressor\.indexer\.": ".indexer.compressor.",
        r"\.compressor\.gate_proj\.": ".compressor.wgate.",
        r"\.compressor\.kv_norm\.": ".compressor.norm.",
        r"\.position_bias$": ".ape",
        r"\.([qo]_[ab]|kv)_proj\.": r".w\1.",
        r"\.q_a_norm\.": ".q_norm.",
        r"\.sinks$": ".attn_sink",
        r"\.mlp\.": ".ffn.",
        r"\.e_score_correction_bias$": ".bias",
        r"\.gate_proj\.": ".w1.",
        r"\.up_proj\.": ".w3.",
        r"\.down_proj\.": ".w2.",
        r"\.weight_scale_inv$": ".scale",
    }.items()
]
_EXPERT_NUMBER = re.compile(r"\.experts\.\d+\.")
_FUSED_EXPERTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def release_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors by their release names. A tensor that fuses all experts becomes one for each matrix."""
    renamed: dict[str, Tensor] = {}
    for stored_name, stored in tensors.items():
        name = _release_name(stored_name)
        prefix, _, last = name.rpartition(".")
        is_fused = last in _FUSED_EXPERTS and len(stored.shape) == 3
        for own_name, tensor in _split_experts(prefix, stored, _FUSED_EXPERTS[last]) if is_fused else [(name, stored)]:
            if own_name in renamed:
                raise ValueError(f"the checkpoint has {own_name} twice: as {renamed[own_name].name} and {tensor.name}")
            renamed[own_name] = tensor
    return renamed


def _release_name(name: str) -> str:
    """Renames all experts of a layer for the price of one, since they are nearly all of a checkpoint's tensors."""
    expert = _EXPERT_NUMBER.search(name)
    if expert is None:
        return _rename(name)
    return _rename(name.replace(expert[0], ".experts.#.")).replace(".experts.#.", expert[0])


@functools.lru_cache(maxsize=4096)
def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def _split_experts(prefix: str, fused: Tensor, matrices: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    experts, rows, columns = fused.shape
    first = dataclasses.replace(fused, shape=(rows // len(matrices), columns))
    for expert in range(experts):
        for index, matrix in enumerate(matrices):
            offset = fused.offset + (expert * len(matrices) + index) * first.nbytes
            yield f"{prefix}.{expert}.{matrix}.weight", dataclasses.replace(first, offset=offset)
