"""How llguidance is asked for a matcher, alike in the router and in the sandbox."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardline_router.text.constraints import MAX_OPTIONAL_PROPERTIES

_MOST_ITEMS_IN_ROW = 4 * MAX_OPTIONAL_PROPERTIES + 100  # The parser keeps four for each.


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(max_items_in_row=_MOST_ITEMS_IN_ROW, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def explain(matcher: LLMatcher) -> str:
    """The rest of llguidance's message lists the grammar as we wrote it, not as the client did."""
    cause = re.split(r"\n\s*\d+ \||<non-verbose", matcher.get_error())[0]
    return " ".join(cause.replace("NoExtensionBias", "nothing can match it").split())[:300]
