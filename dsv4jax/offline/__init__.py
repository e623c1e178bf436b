"""`dsv4jax offline`: runs a file of requests."""
