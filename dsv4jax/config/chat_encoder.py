"""Which release's chat encoder writes a model's prompts."""

from dsv4jax.config.model import Config, Encoder


def encoder_of(config: Config) -> Encoder:
    """Returns the encoder that a config tells. Of V4's two, a DSpark drafter suggests 0731's, and does not prove it."""
    if config.is_v41:
        return "v41"
    return config.chat_encoder or ("first" if config.dspark_block_size is None else "0731")


def choose_encoder(own: Encoder, wanted: Encoder | None) -> Encoder:
    """Returns the `wanted` encoder, or without one the model's `own`. Only V4's two can stand in for each other."""
    if wanted is not None and (wanted == "v41") != (own == "v41"):
        raise ValueError(f"the chat encoder {wanted!r} is not one of DeepSeek-{'V4.1' if own == 'v41' else 'V4'}'s")
    return wanted or own
