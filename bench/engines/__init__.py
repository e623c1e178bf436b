"""dsv4jax beside vLLM on one GPU: a shared workload, a driver for each engine, and the merging of their figures."""
