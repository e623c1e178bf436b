"""The shapes of DeepSeek's releases, for planning and for random weights."""

from dsv4jax.config.architecture import V41
from dsv4jax.config.model import Config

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
FLASH_41 = Config(
    model_type=V41.model_type,
    hidden_size=5120,
    num_hidden_layers=40,
    compress_ratios=(0, 0, *[2] * 18, *[1] * 20, 0, 0, 0),
    q_lora_rank=1280,
    index_n_heads=32,
    n_routed_experts=384,
    num_hash_layers=0,
    moe_intermediate_size=2304,
    rms_norm_eps=1e-20,
    num_nextn_predict_layers=3,
    dspark_block_size=5,
    dspark_noise_token_id=128799,
    dspark_target_layer_ids=(37, 38, 39),
    dspark_markov_rank=256,
    dspark_n_routed_experts=128,
    dspark_num_experts_per_tok=3,
    kv_source_layer_ids=(2, 8, 14, 20),
    index_source_layer_ids=(2, 8, 14, 20, 24, 28, 32, 36),
    candidate_source_layer_id=20,
    candidate_topk_blocks=2048,
    candidate_block_size=8,
    engram_layer_ids=(1, 14),
    engram_num_embeddings=(384_006_168, 384_016_682),
    engram_max_ngram_size=4,
    engram_n_heads=8,
    engram_head_dim=256,
    engram_vocab_size=16_000_000,
    engram_compressed_vocab_size=99_092,
    engram_pad_token_id=2,
)
PRESETS = {"flash": FLASH, "pro": PRO, "flash-4.1": FLASH_41}
