"""`dsv4jax plan`: predicts the capacity and cost of a deployment."""
