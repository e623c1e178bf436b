"""Two sizing functions, at the path from which programs written for dsv4jax 0.1 import them."""

from dsv4jax.engine.contract import min_window_blocks, pages_for

__all__ = ["min_window_blocks", "pages_for"]
