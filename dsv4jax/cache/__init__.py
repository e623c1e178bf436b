"""The KV cache on a device.

`cache` defines its arrays. `batch` defines a step's tokens, and finds the rows that they read and write.
"""
