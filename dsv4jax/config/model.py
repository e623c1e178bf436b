"""The model's shape. Fields carry the names that the release's config.json uses."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from dsv4jax.config.units import MAX_DRAFT_TOKENS, PAGE_TOKENS

type Encoder = Literal["first", "0731"]

SPARSE_RATIO = 4  # layers of this ratio overlap their groups and have an indexer
DRAFTER = "drafter."  # begins the paths of a drafter's weights

# A config may state these, but the architecture has only one value for each.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
_MAY_BE_ZERO = ("num_hash_layers", "eos_token_id", "swiglu_limit", "hc_eps", "num_nextn_predict_layers")
_DSPARK = ("dspark_block_size", "dspark_noise_token_id", "dspark_target_layer_ids", "dspark_markov_rank")
_DSPARK_LAYERS = 3


def _check_numbers(fields: Any) -> None:
    for field in dataclasses.fields(fields):
        value = getattr(fields, field.name)
        if field.type in (int, float):
            number = type(value) in (int, field.type) and math.isfinite(value)
            if not number or value < 0 or (value == 0 and field.name not in _MAY_BE_ZERO):
                raise ValueError(f"{field.name} must be a positive {field.type.__name__}, not {value!r}")


@dataclasses.dataclass(frozen=True)
class Yarn:
    factor: float = 16.0
    original_max_position_embeddings: int = 65536
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are Flash's."""

    vocab_size: int = 129280
    hidden_size: int = 4096
    num_hidden_layers: int = 43
    compress_ratios: tuple[int, ...] = (0, 0, *(4, 128) * 20, 4)  # entries past the last layer are the drafters'
    num_attention_heads: int = 64
    head_dim: int = 512
    qk_rope_head_dim: int = 64
    q_lora_rank: int = 1024
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    n_routed_experts: int = 256
    num_experts_per_tok: int = 6
    num_hash_layers: int = 3
    moe_intermediate_size: int = 2048
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0  # 0 turns the clamp off
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    compress_rope_theta: float = 160000.0
    rope_scaling: Yarn | None = dataclasses.field(default_factory=Yarn)  # of the layers that compress
    max_position_embeddings: int = 1048576
    eos_token_id: int = 1
    num_nextn_predict_layers: int = 0  # above 0 if the model has its drafter
    dspark_block_size: int | None = None  # these four are set in the 0731 release
    dspark_noise_token_id: int | None = None
    dspark_target_layer_ids: tuple[int, ...] | None = None
    dspark_markov_rank: int | None = None
    chat_encoder: Encoder | None = None  # ours: `load` notes the bundled encoder here, so that a save keeps it

    def __post_init__(self) -> None:
        _check_numbers(self)
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError(f"compress_ratios has {len(self.ratios)} entries for {self.num_hidden_layers} layers")
        if any(type(r) is not int or r < 0 or (r and PAGE_TOKENS % r) for r in self.ratios):
            raise ValueError(f"compress_ratios must be 0 or divide {PAGE_TOKENS}, not {list(self.ratios)}")
        if self.num_attention_heads % self.o_groups:
            raise ValueError(f"o_groups {self.o_groups} does not divide num_attention_heads {self.num_attention_heads}")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError(f"num_experts_per_tok {self.num_experts_per_tok} exceeds {self.n_routed_experts} experts")
        widths = (self.head_dim, self.index_head_dim) if SPARSE_RATIO in self.ratios else (self.head_dim,)
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > min(widths):
            raise ValueError(f"qk_rope_head_dim {self.qk_rope_head_dim} must be even, and fit heads of {min(widths)}")
        if self.drafter == "dspark":
            allowed = {
                "dspark_block_size": ([self.dspark_block_size], range(1, MAX_DRAFT_TOKENS + 1)),
                "dspark_noise_token_id": ([self.dspark_noise_token_id], range(self.vocab_size)),
                "dspark_target_layer_ids": (self.dspark_target_layer_ids or [None], range(self.num_hidden_layers)),
                "dspark_markov_rank": ([self.dspark_markov_rank], range(1, self.vocab_size + 1)),
            }
            for name, (values, within) in allowed.items():
                if any(type(value) is not int or value not in within for value in values):
                    raise ValueError(f"{name} must lie in {within}, not {getattr(self, name)!r}")

    @property
    def drafter(self) -> Literal["mtp", "dspark"] | None:
        return None if not self.num_nextn_predict_layers else "mtp" if self.dspark_block_size is None else "dspark"

    @property
    def draft_layers(self) -> Self:
        """The drafter's layers, as a model of their own."""
        count = _DSPARK_LAYERS if self.drafter == "dspark" else 1
        return dataclasses.replace(
            self, num_hidden_layers=count, compress_ratios=(0,) * count, num_hash_layers=0, num_nextn_predict_layers=0
        )

    @property
    def feature_shape(self) -> tuple[int, int]:
        """Of what the drafter reads of a token: its final streams, or for DSpark their mean after some layers."""
        return len(self.dspark_target_layer_ids or range(self.hc_mult)), self.hidden_size

    @property
    def ratios(self) -> tuple[int, ...]:
        """Each layer's compression ratio; 0 for a layer that reads its window only."""
        return self.compress_ratios[: self.num_hidden_layers]

    @property
    def compressed_layers(self) -> dict[int, tuple[int, ...]]:
        """For each ratio but 0, the layers that have it."""
        return {r: tuple(i for i, x in enumerate(self.ratios) if x == r) for r in sorted(set(self.ratios) - {0})}

    def span(self, ratio: int) -> int:
        """How many tokens one compressed entry pools."""
        return 2 * ratio if ratio == SPARSE_RATIO else ratio

    def compressor_columns(self, ratio: int) -> int:
        """The width of a token's values and gates, over all compressors of a layer."""
        return 4 * (self.head_dim + self.index_head_dim) if ratio == SPARSE_RATIO else 2 * self.head_dim

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        """Reads a parsed config.json, as released or as transformers saves it."""
        kind, classes = raw.get("model_type"), raw.get("architectures") or ["DeepseekV4ForCausalLM"]
        if kind != "deepseek_v4" or "DeepseekV4ForCausalLM" not in classes:
            raise ValueError(f"not DeepSeek-V4: model_type is {kind!r} and architectures {raw.get('architectures')}")
        for key, only in _FIXED.items():
            if raw.get(key, only) != only:
                raise ValueError(f"{key} is {raw[key]!r}, but DeepSeek-V4 has {only!r}")
        optional = dict.fromkeys([*_DSPARK, "rope_scaling", "chat_encoder"]) | {"num_nextn_predict_layers": 0}
        raw = {**optional, **raw, **_from_transformers(raw)}
        raw["eos_token_id"] = cls.eos_token_id if raw.get("eos_token_id") is None else raw["eos_token_id"]
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if name not in raw]:
            raise ValueError(f"the config lacks {', '.join(missing)}")
        return cls(**_parse({name: raw[name] for name in names}))

    def to_json(self) -> dict[str, Any]:
        """As the release's config.json has it."""
        raw = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        raw["compress_ratios"] = [*self.ratios, *(self.draft_layers.ratios if self.drafter else ())]
        raw["rope_scaling"] = self.rope_scaling and dataclasses.asdict(self.rope_scaling) | {"type": "yarn"}
        identity = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "topk_method": "noaux_tc"}
        return {**identity, **_FIXED, **raw}

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some fields changed, given as in config.json."""
        if unknown := sorted(changes.keys() - {field.name for field in dataclasses.fields(self)}):
            raise ValueError(f"the config has no field {', '.join(unknown)}")
        return dataclasses.replace(self, **_parse(changes))


def _parse(fields: Mapping[str, Any]) -> dict[str, Any]:
    parsed = dict(fields)
    for name in ("compress_ratios", "dspark_target_layer_ids"):
        if isinstance(fields.get(name), list | tuple):
            parsed[name] = tuple(fields[name])
        elif name in fields and not (name in _DSPARK and fields[name] is None):
            raise ValueError(f"{name} must be a list, not {fields[name]!r}")
    if (scaling := fields.get("rope_scaling")) is not None:
        kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, Mapping) else scaling
        if kind not in ("yarn", "default") or kind is scaling:
            raise ValueError(f"rope_scaling must be YaRN, not {kind!r}")
        known = {field.name: scaling[field.name] for field in dataclasses.fields(Yarn) if field.name in scaling}
        scaled = kind == "yarn" and known.get("original_max_position_embeddings") != 0
        parsed["rope_scaling"] = Yarn(**known) if scaled else None
    return parsed


def _from_transformers(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The release's fields that transformers saves under other names."""
    fields: dict[str, Any] = {}
    if "layer_types" in raw and "compress_ratios" not in raw:
        rates = {"sliding_attention": 0, **raw.get("compress_rates", {})}
        if unknown := sorted(set(raw["layer_types"]) - rates.keys()):
            raise ValueError(f"compress_rates has no entry for the layer type {', '.join(unknown)}")
        if any((kind == "compressed_sparse_attention") != (rates[kind] == SPARSE_RATIO) for kind in raw["layer_types"]):
            raise ValueError(f"compress_rates must be {SPARSE_RATIO} for sparse attention alone, not {rates}")
        fields["compress_ratios"] = [rates[kind] for kind in raw["layer_types"]]
    if "mlp_layer_types" in raw:
        kinds = raw["mlp_layer_types"]
        fields["num_hash_layers"] = hashed = kinds.count("hash_moe")
        if kinds != ["hash_moe"] * hashed + ["moe"] * (len(kinds) - hashed):
            raise ValueError(f"mlp_layer_types must be hash_moe layers and then moe layers, not {kinds}")
    if "compress" in (ropes := raw.get("rope_parameters") or {}):
        fields["rope_theta"], fields["compress_rope_theta"] = (ropes[k]["rope_theta"] for k in ("main", "compress"))
        fields["rope_scaling"] = ropes["compress"]
    if "qk_rope_head_dim" not in raw and "partial_rotary_factor" in raw and "head_dim" in raw:
        fields["qk_rope_head_dim"] = int(raw["head_dim"] * raw["partial_rotary_factor"])
    return fields


FLASH = Config()
PRO = Config(
    hidden_size=7168,
    num_hidden_layers=61,
    compress_ratios=(128, 128, *(4, 128) * 29, 4),
    num_attention_heads=128,
    q_lora_rank=1536,
    o_groups=16,
    index_topk=1024,
    n_routed_experts=384,
    moe_intermediate_size=3072,
    routed_scaling_factor=2.5,
)
PRESETS = {"flash": FLASH, "pro": PRO}
