"""config.json as people publish it: a field that changes the function is read or refused, and never ignored."""

import dataclasses
import json

import pytest

from dsv4jax.config import FLASH, FLASH_41, Config

RELEASED = json.loads(json.dumps(FLASH.to_json()))
YARN = {"factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1, "rope_type": "yarn"}
MAIN = {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.125}
COMPRESS = YARN | {"rope_theta": 160000, "attention_factor": 1.0, "partial_rotary_factor": 0.125}
KINDS = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
LAYER_TYPES = [KINDS[ratio] for ratio in FLASH.ratios]
DSPARK = {
    "num_nextn_predict_layers": 1,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 9,
    "dspark_target_layer_ids": [1],
    "dspark_markov_rank": 8,
}


def read(changes):
    """Flash's config with `changes`, in which ... removes a key."""
    return Config.from_json({name: value for name, value in (RELEASED | changes).items() if value is not ...})


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": ..., "rope_parameters": YARN | {"rope_theta": 10000}},
        {"rope_scaling": None, "rope_theta": ..., "rope_parameters": YARN | {"rope_theta": 10000, "type": "yarn"}},
        {"rope_scaling": ..., "rope_parameters": COMPRESS},
        {"rope_parameters": YARN},
        {"rope_scaling": ..., "qk_rope_head_dim": ..., "rope_parameters": {"main": MAIN, "compress": COMPRESS}},
        {"rope_scaling": {"main": MAIN, "compress": COMPRESS} | MAIN, "compress_rope_theta": ...},
        {"rope_scaling": YARN | {"mscale": 0, "mscale_all_dim": 0, "truncate": True}},
        {"model_type": "deepseek_ref", "n_group": 8, "topk_group": 8, "first_k_dense_replace": 0},
        {"num_hash_layers": ..., "n_hash_layers": 3, "sliding_window": ..., "window_size": 128},
        {"layer_types": LAYER_TYPES, "mlp_layer_types": ["hash_moe"] * 3 + ["moe"] * 40},
        {"hidden_size": ..., "text_config": {"hidden_size": 4096}, "vision_config": {}, "vision_n_layers": 32},
        {"eos_token_id": [1]},
        {"hidden_size": 4096.0, "rope_scaling": YARN | {"original_max_position_embeddings": 65536.0}},
    ],
    ids=str,
)
def test_other_spellings_give_the_same_config(changes, caplog):
    assert read(changes) == FLASH
    assert not caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}, "not DeepSeek-V4.*deepseek_v3"),
        ({"model_type": "deepseek_v41"}, "not DeepSeek-V4: model_type is 'deepseek_v41'"),
        ({"model_type": "deepseek_ref", "engram_layer_ids": [1, 14]}, "engram_layer_ids"),
        ({"scoring_func": "sigmoid"}, "scoring_func is 'sigmoid'"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_group": 8, "topk_group": 4}, "topk_group"),
        ({"compress_ratios": [4]}, "1 entries for 43 layers"),
        ({"compress_ratios": [7] * 43}, "compress_ratios"),
        ({"hidden_size": "128"}, "hidden_size must be a positive int"),
        ({"hidden_size": ...}, "lacks hidden_size"),
        ({"eos_token_id": [1, 2]}, "eos_token_id"),
        ({"rope_scaling": 16}, "rope_scaling"),
        ({"rope_scaling": YARN | {"factor": "16"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "lacks original_max_position_embeddings"),
        ({"rope_scaling": {"factor": 4}}, "rope_type must be yarn"),
        ({"rope_scaling": YARN | {"attention_factor": 1.277}}, "rope_scaling.attention_factor is 1.277"),
        ({"rope_scaling": YARN | {"mscale_all_dim": 1.0}}, "mscale_all_dim"),
        ({"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ({"rope_scaling": ..., "rope_parameters": {"rope_type": "linear", "factor": 2}}, "must be YaRN, not 'linear'"),
        ({"rope_parameters": YARN | {"factor": 32}}, "rope_scaling and rope_parameters differ"),
        ({"rope_parameters": YARN | {"rope_theta": 5e5}}, "rope_parameters.rope_theta implies 500000"),
        ({"rope_parameters": {"main": YARN, "compress": COMPRESS}}, "main has YaRN"),
        ({"rope_parameters": {"main": MAIN, "compress": COMPRESS | {"mscale": 2}}}, "compress.mscale"),
        ({"partial_rotary_factor": 0.5}, "qk_rope_head_dim is 64, but partial_rotary_factor implies 256"),
        ({"layer_types": LAYER_TYPES[::-1]}, "compress_ratios is .* but layer_types"),
        ({"mlp_layer_types": ["moe"] * 43}, "num_hash_layers is 3, but mlp_layer_types implies 0"),
        ({"window_size": 64}, "sliding_window is 128, but window_size"),
        (DSPARK | {"dspark_n_routed_experts": 4}, "dspark_n_routed_experts"),
        (DSPARK | {"dspark_num_experts_per_tok": 0}, "dspark_num_experts_per_tok"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_function_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        read(changes)


def test_an_override_is_held_to_the_same_rules():
    assert FLASH.override({"rope_scaling": {"type": "yarn", "factor": 32}}).rope_scaling.factor == 32
    with pytest.raises(ValueError, match="attention_factor"):
        FLASH.override({"rope_scaling": YARN | {"attention_factor": 2}})


def test_an_unknown_field_is_logged(caplog):
    assert read({"logit_scale": 2}) == FLASH
    assert "logit_scale" in caplog.text


def test_a_pruned_models_drafter_keeps_its_own_experts():
    config = read(DSPARK | {"n_routed_experts": 160, "dspark_n_routed_experts": 256, "dspark_num_experts_per_tok": 3})
    assert (config.draft_layers.n_routed_experts, config.draft_layers.num_experts_per_tok) == (256, 3)
    assert Config.from_json(config.to_json()) == dataclasses.replace(config, compress_ratios=(*FLASH.ratios, 0, 0, 0))


def test_v41s_config_is_read_and_written_as_released(release_data, caplog):
    raw = json.loads((release_data / "configs/DeepSeek-V4.1-Flash/config.json").read_text())
    assert Config.from_json(raw) == FLASH_41 and not caplog.text
    written = json.loads(json.dumps(FLASH_41.to_json()))
    assert Config.from_json(written) == FLASH_41
    differences = {name for name, value in written["text_config"].items() if raw["text_config"].get(name) != value}
    assert differences == {"mlp_bias", "num_hash_layers"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_source_layer_ids": [2, 8, 14]}, "layer 20 has a compression ratio of 1"),
        ({"kv_source_layer_ids": [8, 14, 20]}, "layer 2 has a compression ratio of 2"),
        ({"kv_source_layer_ids": [2, 9, 20]}, "layer 9 .* must be in index_source_layer_ids"),
        ({"kv_source_layer_ids": [8, 2, 20]}, "rising order"),
        ({"index_source_layer_ids": [1, 2, 8, 14, 20]}, "layer 1 .* compress_ratios is 0"),
        ({"candidate_source_layer_id": 14}, "candidate_source_layer_id 14"),
        ({"candidate_source_layer_id": 21}, "candidate_source_layer_id 21"),
        ({"candidate_topk_blocks": 64}, "fewer than index_topk 512"),
        ({"engram_vocab_size": 1000}, r"give tables of \[25874, "),
        ({"engram_head_dim": None}, "engram_head_dim"),
        ({"engram_max_ngram_size": 10}, "engram_max_ngram_size"),
        ({"engram_pad_token_id": 129280}, "engram_pad_token_id"),
        ({"dspark_block_size": None}, "no MTP"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_arrangement_that_v41_does_not_define_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        FLASH_41.override(changes)


def test_engrams_constants():
    engram = FLASH_41.engram
    assert [(moduli[0], moduli[-1]) for moduli in engram.moduli] == [(16000057, 16000463), (16000477, 16000889)]
    assert engram.multipliers(1) == [76632096046245, 4839876093313, 35959672319349, 73987337458391]
    assert engram.multipliers(14) == [67716810739261, 51510806800915, 30921347202721, 82619226485591]
    assert FLASH_41.override({"num_hidden_layers": 3, "num_nextn_predict_layers": 0}).engram_rows == {1: 384006168}
