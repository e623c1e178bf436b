"""Decides what each step runs, and owns the bookkeeping of the KV cache. Nothing here imports JAX."""
