"""Writes this folder with transformers 5.27.1 and PyTorch: one odd-sized model, saved in both of its naming schemes."""

from pathlib import Path

import numpy as np
import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

HERE = Path(__file__).parent
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 512, "beta_fast": 32, "beta_slow": 1}
CONFIG = DeepseekV4Config(
    vocab_size=50, hidden_size=24, moe_intermediate_size=12, num_hidden_layers=4, compress_ratios=[128, 4, 4, 0],
    num_attention_heads=6, head_dim=16, qk_rope_head_dim=8, q_lora_rank=12, o_groups=2, o_lora_rank=6,
    n_routed_experts=8, num_experts_per_tok=3, num_hash_layers=2, routed_scaling_factor=2.5, swiglu_limit=1.0,
    hc_mult=3, hc_sinkhorn_iters=5, sliding_window=24, index_n_heads=24, index_head_dim=16, index_topk=6,
    rope_scaling=YARN, max_position_embeddings=4096,
)  # fmt: skip


def random_like(name, p):
    if "tid2eid" in name:
        return torch.rand(len(p), CONFIG.n_routed_experts).argsort(1)[:, : p.shape[1]]
    if "norm" in name:
        return 1 + 0.2 * torch.randn_like(p)
    is_matrix = p.ndim > 1 and "position_bias" not in name and "embed" not in name
    return torch.randn_like(p) * (p.shape[-1] ** -0.5 if is_matrix else 0.1 if "correction" in name else 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = DeepseekV4ForCausalLM(CONFIG).eval()
    for name, p in model.state_dict().items():
        p.copy_(random_like(name, p))
    tokens = torch.randint(CONFIG.vocab_size, (3, 270))
    np.savez(HERE / "expected.npz", tokens=tokens.numpy(), logits=model(tokens).logits.numpy())
    model.save_pretrained(HERE / "default")
    model.save_pretrained(HERE / "module-names", save_original_format=False)
