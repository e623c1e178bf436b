"""The old home of `ModelContext`."""  # TRANSITION

from dsv4jax.model.context import ModelContext as ModelContext  # TRANSITION
