"""`dsv4jax plan` predicts the capacity, speed and price of a deployment, with no GPU and no weights.

`capacity` holds the calculations, which rest on `dsv4jax.cost` and on the engine's own sizing. `__main__` prints them.
"""
