"""`dsv4jax check` tests a node before it serves.

`kernels` compares the GPU kernels with their references, `exchange` tests the collectives, and `answers` puts questions
to the model. Each yields `Outcome`s, which `__main__` prints.
"""
