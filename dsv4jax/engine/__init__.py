"""Continuous batching: a scheduler on the host, and a runner that drives the devices."""
