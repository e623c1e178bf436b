"""/v1/responses, OpenAI's Responses protocol. Each request carries its whole conversation."""

from dsv4jax.server.routes.responses.request import prepare

__all__ = ["prepare"]
