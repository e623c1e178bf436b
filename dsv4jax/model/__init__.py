"""The Flax NNX modules of DeepSeek-V4 and V4.1, and their drafters.

A module holds the weights of all its layers in stacked arrays, and takes a layer index. Read `model` first, which runs
a step; then `block`, which is one layer; then `mhc`, `attention` and `moe`, which are its parts.
"""
