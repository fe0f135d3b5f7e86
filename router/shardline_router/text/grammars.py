"""Structured output, by llguidance. A grammar compiles on a thread, and without the GIL."""

import asyncio
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardline_router.errors import FieldError

# With free whitespace, a model that is unsure can pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_grammar(schema: dict[str, Any]) -> str:
    return f"start: {_rule(schema)}"


def regex_grammar(regex: str) -> str:
    return LLMatcher.grammar_from_regex(regex)


def calls_grammar(tools: list[dict[str, Any]], several: bool) -> str:
    """A JSON list of calls. Each schema is a rule of its own, so that its `$ref`s still resolve."""
    openings = [json.dumps(f'{{"name": "{tool["name"]}", "arguments": ') for tool in tools]
    calls = " | ".join(f'{opening} arguments_{n} "}}"' for n, opening in enumerate(openings))
    more = '(", " call)*' if several else ""
    schemas = ({"type": "object"} | tool["parameters"] for tool in tools)
    arguments = (f"arguments_{n}: {_rule(schema)}" for n, schema in enumerate(schemas))
    return "\n".join([f'start: "[" call {more} "]"', f"call: {calls}", *arguments])


def _rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _explain(matcher: LLMatcher) -> str:
    """The rest of llguidance's message lists the grammar as we wrote it, not as the client did."""
    cause = re.split(r"\n\s*\d+ \||<non-verbose", matcher.get_error())[0]
    return " ".join(cause.replace("NoExtensionBias", "nothing can match it").split())[:300]


def _verbatim(tokenizer_json: str) -> str:
    """Text that a grammar forces is tokenized, and a normalizer may only respell its spaces."""
    tokenizer = json.loads(tokenizer_json)
    if normalizer := tokenizer["normalizer"]:
        steps = normalizer.get("normalizers", [normalizer])
        kept = [step for step in steps if step.get("pattern") == {"String": " "}]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": kept}
    return json.dumps(tokenizer)


class Matcher:
    """One request's place in its grammar. Once the grammar is complete, only an end token fits."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def error(self) -> str:
        return _explain(self._matcher)

    def mask(self) -> bytes:
        return self._matcher.compute_bitmask()

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())


class Grammars:
    def __init__(self, tokenizer_json: str, vocab_size: int, end_token_ids: frozenset[int]) -> None:
        """Indexes the vocabulary. That holds the GIL, so it cannot wait for the first request."""
        self._lanes = ThreadPoolExecutor(2, "grammar")
        self._tokenizer: LLTokenizer | None = None
        self._obstacle = "the model has no end token"
        try:
            if end_token_ids:
                self._tokenizer = LLTokenizer(
                    _verbatim(tokenizer_json), vocab_size, sorted(end_token_ids)
                )
        except ValueError as error:
            self._obstacle = f"grammars cannot read its tokenizer: {error!s:.200}"

    def is_special(self, token_id: int) -> bool:
        """Whether a grammar must name this token by its id, since no text matches it."""
        return bool(self._tokenizer and self._tokenizer.is_special_token(token_id))

    async def compile(self, field: str, grammar: str, resumed: Sequence[int]) -> Matcher:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lanes, self._compile, field, grammar, resumed)

    def _compile(self, field: str, grammar: str, resumed: Sequence[int]) -> Matcher:
        if self._tokenizer is None:
            raise FieldError(field, f"cannot be used with this model: {self._obstacle}")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the costliest mask, and some faults only show in it
        if matcher.is_error():
            raise FieldError(field, f"cannot be enforced: {_explain(matcher)}")
        for token_id in resumed:  # one at a time, so that the event loop gets its turns
            if not matcher.consume_token(token_id):
                raise FieldError("resume_token_ids", f"does not match {field}")
        return Matcher(matcher)
