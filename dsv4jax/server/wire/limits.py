"""The stated limits on one request. The body's size and the queue's length are set at start-up."""

MAX_BODY_BYTES = 16 * 2**20  # the default
MAX_N = 128
MAX_CHOICES = 1024  # prompts times `n`
MAX_SCHEMA_BYTES = 128 * 2**10  # a JSON schema, or all the enforced tool schemas together
MAX_PATTERN_BYTES = 32 * 2**10  # a regex or a grammar
MAX_STOP_STRINGS = 16
