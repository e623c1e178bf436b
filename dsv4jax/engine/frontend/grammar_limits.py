"""The stated limits on a grammar, and llguidance's errors in the words of those limits."""

import llguidance

MAX_GRAMMAR_BYTES = 4 * 2**20
MAX_COMPILE_CPU_S = 2.0
MAX_COMPILE_MEMORY_BYTES = 2 * 2**30
MAX_COMPILE_STACK_BYTES = 64 * 2**20  # llguidance recurses along rules and references
MAX_MASK_CPU_S = 1.0

# llguidance's own limits, in its own units. The first three are above its defaults, which 500 optional properties,
# 2,000 choices or a string with a maximum length pass. None of them bounds time: an ambiguous grammar stays within
# them all and takes seconds a mask.
MAX_ALTERNATIVES = 20_000
MAX_MASK_PARSER_ITEMS = 200_000
MAX_MASK_REGEX_STEPS = 2_000_000
MAX_COMPILE_REGEX_STEPS = 1_000_000
MAX_REGEX_STATES = 250_000
MAX_SYMBOLS = 500_000

_COMPILE_REGEX_LIMIT = (
    f"its patterns and strings take more than the limit of {MAX_COMPILE_REGEX_STEPS:,} steps to compile"
)
# A piece of llguidance's message, and what to say instead.
_LIMITS_BY_MESSAGE = {
    "Current row has": (
        f"it offers more than the limit of {MAX_ALTERNATIVES:,} alternatives at one point; "
        "a choice counts as one, and an optional property as four"
    ),
    "Too many items": f"its rules take more than the limit of {MAX_MASK_PARSER_ITEMS:,} steps to check for one token",
    "too many expressions": (
        f"its patterns and length bounds take more than the limit of {MAX_MASK_REGEX_STEPS:,} steps "
        "to check for one token"
    ),
    "too many states": f"its patterns need more than the limit of {MAX_REGEX_STATES:,} states",
    "(number of symbols) too big": f"it has more than the limit of {MAX_SYMBOLS:,} symbols",
    "(grammar) too big": _COMPILE_REGEX_LIMIT,
    "precomputation failed": _COMPILE_REGEX_LIMIT,
    "fuel exhausted": _COMPILE_REGEX_LIMIT,
    "relevance check fuel": _COMPILE_REGEX_LIMIT,
}
_MAX_MESSAGE_CHARS = 500


class GrammarError(RuntimeError):
    """The grammar is malformed, or allows no way to go on."""


class GrammarTooComplex(GrammarError):
    """The grammar has passed a limit, which the message names."""


def new_matcher(vocabulary: llguidance.LLTokenizer, source: str) -> llguidance.LLMatcher:
    """Compiles a grammar under the limits. A bad grammar gives a matcher in its error state."""
    limits = llguidance.LLParserLimits(
        max_items_in_row=MAX_ALTERNATIVES,
        initial_lexer_fuel=MAX_COMPILE_REGEX_STEPS,
        step_lexer_fuel=MAX_MASK_REGEX_STEPS,
        step_max_items=MAX_MASK_PARSER_ITEMS,
        max_lexer_states=MAX_REGEX_STATES,
        max_grammar_size=MAX_SYMBOLS,
        verbose_errors=False,  # these would quote the grammar and the parser's state to the client
    )
    return llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)


def check_matcher(matcher: llguidance.LLMatcher) -> None:
    """Raises a `GrammarError` if the matcher is in its error state, which it never leaves."""
    if not matcher.is_error():
        return
    message = matcher.get_error().replace("<non-verbose/>", "").strip()
    for piece, limit in _LIMITS_BY_MESSAGE.items():
        if piece in message:
            raise GrammarTooComplex(limit)
    raise GrammarError(message[:_MAX_MESSAGE_CHARS])
