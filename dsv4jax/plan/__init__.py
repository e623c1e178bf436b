"""`dsv4jax plan` predicts the capacity, speed and price of a deployment, with no GPU and no weights.

`capacity` asks the engine's own sizing what fits. `replay` runs traffic through the engine's own scheduler, and
`forecast` prices its steps with `dsv4jax.cost`. `__main__` prints the results.
"""
