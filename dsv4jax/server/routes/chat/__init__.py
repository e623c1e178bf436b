"""/v1/chat/completions, OpenAI's Chat Completions protocol."""

from dsv4jax.server.routes.chat.request import prepare

__all__ = ["prepare"]
