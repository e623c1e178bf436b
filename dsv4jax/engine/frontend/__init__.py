"""Turns prompts into requests, and sampled tokens into results. Nothing here imports JAX."""
