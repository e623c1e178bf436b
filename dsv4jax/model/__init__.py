"""The Flax modules of DeepSeek-V4 and its drafters."""
