"""`dsv4jax diagnose` profiles the decode step, and says what limits a deployment.

`workload` drives the engine's step with synthetic requests, and `trace` assigns the device's kernels to the parts of
the step. `measure` makes a `Profile` from both, `verdict` judges a profile, and `report` shows and saves the result.
`one_rank` builds the model of one rank, for a machine with a single GPU.
"""
