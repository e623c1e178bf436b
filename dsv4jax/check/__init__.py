"""`dsv4jax check`: tests a node before it serves."""
