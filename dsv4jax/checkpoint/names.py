"""Gives the tensors that transformers saves the names that they have in the release."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from dsv4jax.checkpoint.safetensors import Tensor

# Applied in order, each to the result of those before.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^model\.": "",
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
_FUSED_EXPERTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def release_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
        prefix, _, last = name.rpartition(".")
        if last in _FUSED_EXPERTS and len(tensor.shape) == 3:
            renamed.update(_split_experts(prefix, tensor, _FUSED_EXPERTS[last]))
        else:
            renamed[name] = tensor
    return renamed


def _split_experts(prefix: str, fused: Tensor, matrices: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    experts, rows, columns = fused.shape
    piece = dataclasses.replace(fused, shape=(rows // len(matrices), columns))
    for expert in range(experts):
        for i, matrix in enumerate(matrices):
            offset = fused.offset + (expert * len(matrices) + i) * piece.nbytes
            yield f"{prefix}.{expert}.{matrix}.weight", dataclasses.replace(piece, offset=offset)
