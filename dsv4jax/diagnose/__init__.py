"""`dsv4jax diagnose`: profiles the decode step, and says what limits it."""
