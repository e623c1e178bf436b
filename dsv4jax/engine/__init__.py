"""Continuous batching: a scheduler on the host, and a runner that drives the devices.

`engine` joins the two halves, and `contract` is all that they know of each other. `core`, `frontend` and `scheduler`
keep the books without JAX. `runner` compiles and launches the programs, and `device` holds their traced code.
"""
