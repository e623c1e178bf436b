"""/v1/messages and /v1/messages/count_tokens, Anthropic's Messages protocol."""

from dsv4jax.server.routes.messages.request import count_tokens, prepare

__all__ = ["count_tokens", "prepare"]
