"""`dsv4jax quality`: compares two ways of loading a model."""
