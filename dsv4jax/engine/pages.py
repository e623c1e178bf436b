"""The first release's home of two sizing functions, which programs may still import from here."""

from dsv4jax.engine.contract import min_window_blocks, pages_for

__all__ = ["min_window_blocks", "pages_for"]
