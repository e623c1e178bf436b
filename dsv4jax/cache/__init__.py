"""The KV cache on a device."""
