"""Overrides that make nano quick to compile. Its two like layers compile as one."""

SMALL_NANO = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "o_groups": 1,
    "index_topk": 16,
    "compress_ratios": [4, 4],
    "n_routed_experts": 4,
}
