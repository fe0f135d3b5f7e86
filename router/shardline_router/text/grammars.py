"""Structured output, by llguidance. A grammar compiles on a thread, and without the GIL."""

import asyncio
import functools
import json
import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from shardline_router.errors import FieldError

if TYPE_CHECKING:
    from shardline_router.request import Grammar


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

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self.error = ""  # kept here, since llguidance's matcher is for one thread at a time
        self._matcher, self._tokenizer = matcher, tokenizer
        self._mask: bytes | None = None  # of this place, once it is known

    def mask(self) -> bytes:
        return self._mask or self._keep(self._matcher.compute_bitmask())

    def advance(self, token_id: int) -> None:
        """In an ambiguous grammar this can take 100 ms, and llguidance drops the GIL for it only
        if there are several matchers. So another goes with it, which does nothing."""
        self._mask, idle = None, _idle_matcher(self._tokenizer).deep_copy()
        executor = _own_executor(threading.get_ident())
        if not executor.consume_token_par([(self._matcher, token_id), (idle, 0)])[0]:
            self.error = _explain(self._matcher)

    def copy(self) -> "Matcher":
        other = Matcher(self._matcher.deep_copy(), self._tokenizer)
        other.error, other._mask = self.error, self._mask
        return other

    def _keep(self, mask: bytes) -> bytes:
        self._mask = mask
        if self._matcher.is_error():
            self.error = _explain(self._matcher)
        return mask

    @staticmethod
    def advance_all(moves: list[tuple["Matcher", int]]) -> None:
        """Computes their next masks too: in parallel, and dropping the GIL just twice."""
        executor, matchers = _batch_executor(), [matcher for matcher, _ in moves]
        executor.consume_token_par([(matcher._matcher, token_id) for matcher, token_id in moves])
        masks = np.empty((len(moves), -(-matchers[0]._tokenizer.vocab_size // 32)), np.int32)
        places = [(matcher._matcher, index) for index, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(executor, places, masks)
        for matcher, mask in zip(matchers, masks, strict=True):
            matcher._keep(mask.tobytes())


def advance_together(moves: Sequence[tuple["Grammar", int]]) -> None:
    """Gives each grammar its token."""
    ours = [(grammar, token_id) for grammar, token_id in moves if isinstance(grammar, Matcher)]
    if len(ours) == len(moves) > 1:
        Matcher.advance_all(ours)
    else:
        for grammar, token_id in moves:
            grammar.advance(token_id)


@functools.cache
def _own_executor(thread: int) -> LLExecutor:
    """One for each thread, so that a slow grammar holds up no other's."""
    return LLExecutor(1)


@functools.cache
def _idle_matcher(tokenizer: LLTokenizer) -> LLMatcher:
    """Its grammar is invalid, so it refuses any token at once."""
    return LLMatcher(tokenizer, "", log_level=0)


@functools.cache
def _batch_executor() -> LLExecutor:
    """Shards on this machine need its cores more."""
    return LLExecutor(min(max(len(os.sched_getaffinity(0)) // 4, 2), 8))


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
        compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher = Matcher(compiled, self._tokenizer)
        matcher.mask()  # the costliest mask, and some faults only show in it
        if matcher.error:
            raise FieldError(field, f"cannot be enforced: {matcher.error}")
        for token_id in resumed:  # one at a time, so that the event loop gets its turns
            if not compiled.consume_token(token_id):
                raise FieldError("resume_token_ids", f"does not match {field}")
        return Matcher(compiled, self._tokenizer) if resumed else matcher
