"""The KV cache on a device.

`cache` defines its arrays. `batch` defines a step's tokens, and finds the rows that they read and write.
`transfer` copies its pages, window blocks and compressor state between DP ranks.
"""
