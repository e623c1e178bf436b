"""The old home of these names."""  # TRANSITION

from dsv4jax.model.context import ModelContext as ModelContext  # TRANSITION
from dsv4jax.model.context import Weights as Weights  # TRANSITION
from dsv4jax.model.linear import Fixed as Fixed  # TRANSITION
from dsv4jax.model.linear import Linear as Linear  # TRANSITION
from dsv4jax.model.probe import StepOptions as StepOptions  # TRANSITION
