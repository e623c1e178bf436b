"""The HTTP server and its protocols. Nothing here imports JAX."""
