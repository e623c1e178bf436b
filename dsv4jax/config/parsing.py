"""Reads config.json, as DeepSeek, transformers and other engines write it, into the fields of a `Config`.

No field that changes the model's function is ignored. Such a field is either read or refused by name, and two fields
that state one thing must agree. A field that this module has never heard of is logged.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from dsv4jax.config.architecture import V4, V41, Architecture
from dsv4jax.config.layers import SPARSE_RATIO

logger = logging.getLogger(__name__)

# A config may state these, but the architecture has only one value for each.
FIXED_FIELDS = {
    "topk_method": "noaux_tc",
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
_FIXED_V3_FIELDS = {
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "rope_interleave": True,
}  # V3's, in SGLang's copies
_MODEL_TYPES = {V4.model_type: V4, "deepseek_ref": V4, V41.model_type: V41}  # SGLang's copies have the second
_ALIASES = {
    "num_local_experts": "n_routed_experts",
    "n_hash_layers": "num_hash_layers",
    "window_size": "sliding_window",
    "score_func": "scoring_func",
}
# Each of these turns on something that DeepSeek-V4 does not have.
_UNSUPPORTED = ("use_index_cache", "per_layer_config", "attn_logit_softcapping", "final_logit_softcapping")
_READ_INDIRECTLY = (
    "model_type", "architectures", "text_config", "layer_types", "compress_rates", "mlp_layer_types",
    "rope_parameters", "partial_rotary_factor", "n_group", "topk_group",
)  # fmt: skip
# These concern training, storage or images, or repeat a size that the tensors' shapes confirm.
_WITHOUT_EFFECT = (
    "attention_dropout", "auto_map", "aux_loss_alpha", "bos_token_id", "compression_config", "dtype", "ep_size",
    "expert_dtype", "initializer_range", "intermediate_size", "kv_lora_rank", "output_router_logits", "pad_token_id",
    "pretraining_tp", "qk_nope_head_dim", "quantization", "quantization_config", "router_aux_loss_coef",
    "router_jitter_noise", "seq_aux", "torch_dtype", "transformers_version", "use_cache", "v_head_dim",
)  # fmt: skip
_PREFIXES_WITHOUT_EFFECT = ("_", "vision_", "image_")

_YARN_FIELDS = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow")
# YaRN's other options, with the values at which they do nothing. V4's YaRN changes frequencies, and no magnitude.
_NEUTRAL_ROPE_OPTIONS: dict[str, tuple[Any, ...]] = {
    "attention_factor": (None, 1),
    "attn_factor": (None, 1),
    "extrapolation_factor": (None, 1),
    "mscale": (None, 0),
    "mscale_all_dim": (None, 0),
    "truncate": (None, True),
}


class _Fields:
    """Collects a config's fields, and remembers which key stated each."""

    def __init__(self, raw: Mapping[str, Any]):
        self.values = dict(raw)
        self._stated_by = {name: name for name in raw}

    def state(self, name: str, value: Any, *, by: str) -> None:
        """Sets a field to what the key `by` implies. Engines differ on which of two keys wins, so they must agree."""
        if self.values.get(name) is None:
            self.values[name] = value
            self._stated_by[name] = by
        elif self.values[name] != value:
            raise ValueError(
                f"{self._stated_by[name]} is {self.values[name]!r}, but {by} implies {value!r}: "
                "make them agree, or remove one"
            )


def read_fields(raw: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Returns those of the fields `names` that a parsed config.json states, in the release's own spelling."""
    architecture = _identify(raw)
    fields = _Fields({**raw, "model_type": architecture.model_type})
    for name, value in _mapping(raw, "text_config").items():
        if name not in ("model_type", "architectures") and value is not None:
            fields.state(name, value, by=f"text_config.{name}")
    for alias, name in _ALIASES.items():
        if fields.values.get(alias) is not None:
            fields.state(name, fields.values[alias], by=alias)
    _check_architecture(fields.values)
    _read_layer_types(fields)
    _read_mlp_layer_types(fields)
    _read_rope(fields)
    if architecture is V41:
        _read_v41_defaults(fields.values)
    _log_unknown(fields.values, names)
    return {name: value for name, value in fields.values.items() if name in names}


def read_yarn(table: Any, key: str = "rope_scaling") -> dict[str, Any] | None:
    """Returns the YaRN parameters in a rotary table, or None if the table is not scaled. `key` names it in errors."""
    if table is None:
        return None
    if not isinstance(table, Mapping):
        raise ValueError(f"{key} must be an object that describes YaRN, not {table!r}")
    kinds = [table[name] for name in ("rope_type", "type") if table.get(name) is not None]
    kind = kinds[0] if kinds else "default"
    if kind not in ("yarn", "default") or any(other != kind for other in kinds):
        raise ValueError(f"{key} must be YaRN, not {' and '.join(repr(other) for other in kinds)}")
    for name, value in table.items():
        if name in _YARN_FIELDS and not kinds:
            raise ValueError(f"{key} has {name}, so its rope_type must be yarn")
        if name not in (*_YARN_FIELDS, "rope_type", "type") and value not in _NEUTRAL_ROPE_OPTIONS.get(name, (None,)):
            raise ValueError(f"{key}.{name} is {value!r}, but DeepSeek-V4's rotary embedding has no such option")
    if kind == "default" or table.get("original_max_position_embeddings") == 0:
        return None
    return {name: table[name] for name in _YARN_FIELDS if name in table}


def _mapping(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = values.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{key} must be an object, not {value!r}")
    return value


def _names(values: Mapping[str, Any], key: str) -> list[str]:
    value = values.get(key) or []
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"{key} must be a list of names, not {value!r}")
    return list(value)


def _identify(raw: Mapping[str, Any]) -> Architecture:
    model_type = raw.get("model_type")
    classes = [name.replace("ConditionalGeneration", "CausalLM") for name in _names(raw, "architectures")]
    architecture = _MODEL_TYPES.get(model_type) if isinstance(model_type, str) else None
    if architecture is None or (classes and architecture.class_name not in classes):
        raise ValueError(
            f"not DeepSeek-V4: model_type is {model_type!r} and architectures {raw.get('architectures')}, "
            f"where V4 has {V4.model_type!r} and {[V4.class_name]}, and V4.1 {V41.model_type!r} and {[V41.class_name]}"
        )
    return architecture


def _read_v41_defaults(values: dict[str, Any]) -> None:
    """Reads the ways in which a config of V4.1 says that it has no hash layers, and no candidate pool."""
    values.setdefault("num_hash_layers", 0)
    if values.get("candidate_source_layer_id") == -1:
        values["candidate_source_layer_id"] = None


def _check_architecture(values: Mapping[str, Any]) -> None:
    for name, only in (FIXED_FIELDS | _FIXED_V3_FIELDS).items():
        if values.get(name, only) != only:
            raise ValueError(f"{name} is {values[name]!r}, but DeepSeek-V4 has {only!r}")
    for name in _UNSUPPORTED:
        if values.get(name):
            raise ValueError(f"{name} is {values[name]!r}, but DeepSeek-V4 has no such feature")
    groups = values.get("n_group") or 1
    chosen_groups = values.get("topk_group") or groups
    if groups not in (1, chosen_groups):
        raise ValueError(f"topk_group is {chosen_groups!r} of n_group {groups!r}, but DeepSeek-V4 routes to any expert")


def _read_layer_types(fields: _Fields) -> None:
    """Reads the names that transformers saves in place of `compress_ratios`."""
    kinds = _names(fields.values, "layer_types")
    if not kinds:
        return
    rates = {"sliding_attention": 0, "compressed_sparse_attention": SPARSE_RATIO, "heavily_compressed_attention": 128}
    rates |= _mapping(fields.values, "compress_rates")
    for kind in kinds:
        if kind not in rates:
            raise ValueError(f"compress_rates has no entry for the layer type {kind}")
        # A `Config` keeps only the ratio, so the ratio has to tell the kind.
        if (kind == "compressed_sparse_attention") != (rates[kind] == SPARSE_RATIO):
            raise ValueError(f"compress_rates must be {SPARSE_RATIO} for sparse attention alone, not {rates}")
    ratios = [rates[kind] for kind in kinds]
    stated = fields.values.get("compress_ratios")
    if not isinstance(stated, list | tuple) or list(stated[: len(ratios)]) != ratios:  # it may go on, for the drafter
        fields.state("compress_ratios", ratios, by="layer_types")


def _read_mlp_layer_types(fields: _Fields) -> None:
    """Reads the names that transformers saves in place of `num_hash_layers`."""
    kinds = _names(fields.values, "mlp_layer_types")
    if not kinds:
        return
    hashed = kinds.count("hash_moe")
    if kinds != ["hash_moe"] * hashed + ["moe"] * (len(kinds) - hashed):
        raise ValueError(f"mlp_layer_types must be hash_moe layers and then moe layers, not {kinds}")
    stated = fields.values.get("num_hash_layers")
    if type(stated) is not int or min(stated, len(kinds)) != hashed:  # a cut model may have fewer layers than that
        fields.state("num_hash_layers", hashed, by="mlp_layer_types")


def _read_rope(fields: _Fields) -> None:
    """Reads `rope_scaling` and `rope_parameters`. Either may be flat, or hold a `main` and a `compress` table."""
    stated = {key: _mapping(fields.values, key) for key in ("rope_scaling", "rope_parameters")}
    _read_rotary_share(fields, fields.values.get("partial_rotary_factor"), by="partial_rotary_factor")
    scalings = {}
    for key, table in stated.items():
        if "main" in table or "compress" in table:
            scalings[key] = _read_nested_rope(fields, table, key)
        elif table:
            # A flat table holds the base of the plain layers beside the scaling of the layers that compress.
            repeats_compress = table.get("rope_theta") == fields.values.get("compress_rope_theta")
            base = "compress_rope_theta" if repeats_compress and "rope_theta" in fields.values else "rope_theta"
            scalings[key] = _read_table(fields, table, key=key, base=base)
    if len(scalings) == 2 and scalings["rope_scaling"] != scalings["rope_parameters"]:
        raise ValueError(f"rope_scaling and rope_parameters differ in YaRN, {scalings}: make them agree, or remove one")
    fields.values["rope_scaling"] = next(iter(scalings.values()), None)


def _read_nested_rope(fields: _Fields, tables: Mapping[str, Any], key: str) -> dict[str, Any] | None:
    if "compress" not in tables:
        raise ValueError(f"{key} has a main table, and lacks the compress table")
    if _read_table(fields, _mapping(tables, "main"), key=f"{key}.main", base="rope_theta") is not None:
        raise ValueError(f"{key}.main has YaRN, but DeepSeek-V4 scales only the layers that compress")
    scaling = _read_table(fields, _mapping(tables, "compress"), key=f"{key}.compress", base="compress_rope_theta")
    # Some versions of transformers leave the keys of the flat form beside the two tables.
    flat = {name: value for name, value in tables.items() if name not in ("main", "compress", "rope_theta")}
    if _read_table(fields, flat, key=key, base="rope_theta") not in (None, scaling):
        raise ValueError(f"{key} has YaRN parameters that differ from those of {key}.compress: remove them")
    return scaling


def _read_table(fields: _Fields, table: Mapping[str, Any], *, key: str, base: str) -> dict[str, Any] | None:
    """Reads a rotary table's base into the field `base`, and returns its scaling as the release spells it."""
    options = dict(table)
    theta = options.pop("rope_theta", None)
    if theta is not None:
        fields.state(base, theta, by=f"{key}.rope_theta")
    _read_rotary_share(fields, options.pop("partial_rotary_factor", None), by=f"{key}.partial_rotary_factor")
    yarn = read_yarn(options, key)
    if yarn is None:
        return None
    for name in ("factor", "original_max_position_embeddings"):
        if name not in yarn:
            raise ValueError(f"{key} is YaRN, and lacks {name}")
    return {"type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0} | yarn


def _read_rotary_share(fields: _Fields, share: Any, *, by: str) -> None:
    head_dim = fields.values.get("head_dim")
    if share is None or type(head_dim) is not int:
        return
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise ValueError(f"{by} must be above 0 and at most 1, not {share!r}")
    fields.state("qk_rope_head_dim", round(head_dim * share), by=by)


def _log_unknown(values: Mapping[str, Any], names: Collection[str]) -> None:
    known = {*names, *FIXED_FIELDS, *_FIXED_V3_FIELDS, *_ALIASES, *_UNSUPPORTED, *_READ_INDIRECTLY, *_WITHOUT_EFFECT}
    unknown = [
        name
        for name, value in values.items()
        if value is not None and name not in known and not name.startswith(_PREFIXES_WITHOUT_EFFECT)
    ]
    if unknown:
        logger.warning("DeepSeek-V4 has no such config fields, so they have no effect: %s", sorted(unknown))
