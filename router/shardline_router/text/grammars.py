"""Structured output, by llguidance. A grammar compiles on a thread, and without the GIL.

There are three lanes, so that a cheap grammar never waits behind a costly one: for short grammars,
for short ones that have proved slow, and for long ones. The last two yield to all other work.
"""

import asyncio
import functools
import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from shardline_router.errors import FieldError
from shardline_router.memory import current_claim, hold
from shardline_router.text.constraints import Unenforceable
from shardline_router.text.constraints.matching import explain, new_matcher
from shardline_router.text.constraints.sandbox import MAX_MEMORY, Sandbox
from shardline_router.text.constraints.vocabulary import skeleton, writable

if TYPE_CHECKING:
    from shardline_router.request import Grammar


_SHORT = 16 << 10  # characters
_QUICK_SECONDS, _SHORT_SECONDS, _LONG_SECONDS = 0.05, 0.25, 0.4  # of one core
_YIELDING = 10  # as a niceness: a tenth of a busy core, and all of an idle one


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
            self.error = explain(self._matcher)

    def resume(self, token_ids: Sequence[int]) -> bool:
        """Whether they fit. They go one at a time, so that the event loop gets its turns."""
        self._mask = None
        return all(self._matcher.consume_token(token_id) for token_id in token_ids)

    def copy(self) -> "Matcher":
        other = Matcher(self._matcher.deep_copy(), self._tokenizer)
        other.error, other._mask = self.error, self._mask
        return other

    def _keep(self, mask: bytes) -> bytes:
        self._mask = mask
        if self._matcher.is_error():
            self.error = explain(self._matcher)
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


class _Lane:
    """Compiles the grammars that take up to some time. It tries each in a sandbox first."""

    def __init__(self, sandbox: Sandbox, seconds: float, niceness: int, remembered: int) -> None:
        self.seconds = seconds
        # On Linux a thread has its own niceness, and the sandbox's process inherits it.
        self._threads = ThreadPoolExecutor(1 if niceness else 2, "grammar", os.nice, (niceness,))
        self._prepare = functools.lru_cache(remembered)(sandbox.prepare)

    async def compile(self, tokenizer: LLTokenizer, grammar: str) -> Matcher | None:
        run = functools.partial(asyncio.get_running_loop().run_in_executor, self._threads)
        if not (prepared := await run(self._prepare, grammar, self.seconds)):
            return None
        hold(prepared.size)
        return await run(_compile, tokenizer, prepared.grammar)


def _compile(tokenizer: LLTokenizer, grammar: str) -> Matcher:
    matcher = Matcher(new_matcher(tokenizer, grammar), tokenizer)
    matcher.mask()  # the costliest mask, and some faults only show in it
    if matcher.error:
        raise Unenforceable(matcher.error)
    return matcher


class TooCostlyError(FieldError):
    def __init__(self, field: str, seconds: float) -> None:
        limits = f"{seconds} s of a core and {MAX_MEMORY >> 20} MiB"
        super().__init__(field, f"is too complex to compile; the limit is {limits}")


class Grammars:
    def __init__(self, tokenizer_json: str, vocab_size: int, end_token_ids: frozenset[int]) -> None:
        """Indexes the vocabulary. That holds the GIL, so it cannot wait for the first request."""
        tokenizer = writable(tokenizer_json, vocab_size)
        self._tokenizer: LLTokenizer | None = None
        self._obstacle = "the model has no end token"
        try:
            if ends := sorted(token_id for token_id in end_token_ids if token_id < vocab_size):
                self._tokenizer = LLTokenizer(json.dumps(tokenizer), vocab_size, ends)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # Rust's panic, as at a token of kilobytes, is no Exception.
            self._obstacle = f"grammars cannot read its tokenizer: {error!s:.200}"

        special = [t["content"] for t in tokenizer["added_tokens"] if self.is_special(t["id"])]
        vocabulary = skeleton(special, vocab_size)
        self._short_lanes = [
            _Lane(Sandbox(vocabulary), _QUICK_SECONDS, niceness=0, remembered=256),
            _Lane(Sandbox(vocabulary), _SHORT_SECONDS, _YIELDING, remembered=32),
        ]
        self._long_lanes = [_Lane(Sandbox(vocabulary), _LONG_SECONDS, _YIELDING, remembered=8)]

    def is_special(self, token_id: int) -> bool:
        """Whether a grammar must name this token by its id, since no text matches it."""
        known = self._tokenizer
        return bool(known and token_id < known.vocab_size and known.is_special_token(token_id))

    async def compile(self, field: str, grammar: str, resumed: Sequence[int]) -> Matcher:
        if self._tokenizer is None:
            raise FieldError(field, f"cannot be used with this model: {self._obstacle}")
        current_claim().until_queued.close()  # Else long prompts would wait while it does.
        try:
            for lane in self._short_lanes if len(grammar) <= _SHORT else self._long_lanes:
                if matcher := await lane.compile(self._tokenizer, grammar):
                    break
            else:
                raise TooCostlyError(field, lane.seconds)
        except Unenforceable as error:
            raise FieldError(field, f"cannot be enforced: {error}") from None
        if resumed and not await asyncio.to_thread(matcher.resume, resumed):
            raise FieldError("resume_token_ids", f"does not match {field}")
        return matcher
