"""DeepSeek-V4's ops on plain arrays.

Each op is a package with one signature, a plain JAX reference and GPU kernels. An op that needs a layer's weights or
cache takes the whole stack and a layer index, so that a loop over layers never copies a slice.
"""
