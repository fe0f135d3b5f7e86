"""Finds runs of calls in an answer. Whatever turns out not to be a call stays text."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from shardline_router.text.parsing.expected import Expected, Tool
from shardline_router.text.parsing.lark import Lark, any_of, either, quoted
from shardline_router.text.parsing.parts import Parts
from shardline_router.text.parsing.reader import SPACE, Reader, Reading


class Syntax(Protocol):
    """How one call is written."""

    @property
    def first(self) -> re.Pattern[str]:
        """Its first character."""

    @property
    def markers(self) -> Collection[str]: ...

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[bool]: ...

    def rule(self, lark: Lark, tool: Tool) -> str: ...


@dataclass(frozen=True)
class Run:
    """Calls in a row, and the words around them. A model need not write all of those."""

    syntax: Syntax
    opening: tuple[str, ...]
    between: tuple[str, ...]
    closing: tuple[str, ...] = ()

    @property
    def bracket(self) -> str:
        """If it opens with a mere bracket and no marker, it counts only at an answer's start."""
        return "{" if not self.opening else "[" if self.opening[0] == "[" else ""

    def rule(self, lark: Lark, expected: Expected, text: str = "") -> str:
        call = lark.rule(either(self.syntax.rule(lark, tool) for tool in expected.tools.values()))
        opening = lark.words(*self.opening)
        if text:
            opening = f"{lark.then(text, self.opening[0])} {lark.words(*self.opening[1:])}"
        more = f"({lark.words(*self.between)} {call})*" if expected.several else ""
        return f"{opening} {call} {more} {lark.words(*self.closing)}"


@dataclass(frozen=True)
class CallFormat:
    runs: tuple[Run, ...]
    end_tokens: tuple[str, ...] = ()

    @cached_property
    def markers(self) -> frozenset[str]:
        return frozenset(self._fillers).union(*(run.syntax.markers for run in self.runs))

    @cached_property
    def _openers(self) -> list[str]:
        return [*dict.fromkeys(run.opening[0] for run in self.runs if not run.bracket)]

    @cached_property
    def _fillers(self) -> list[str]:
        words = {w for run in self.runs for w in (*run.opening, *run.between, *run.closing)}
        return sorted(filter(str.strip, words), key=lambda word: (-len(word), word))

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[None]:
        yield from reader.span(SPACE)
        start = yield from reader.peek()
        if runs := [run for run in self.runs if start and run.bracket == start]:
            yield from reader.accept("[")
            yield from self._read_run(reader, parts, expected, runs, bare=True)
        elif expected.answer:  # Then the grammar allows calls only in place of the answer.
            for opener in self._openers:
                if (yield from reader.sees(opener)):
                    yield from self._read_run(reader, parts, expected, self.runs)
        parts.text.append(reader.release())
        openers = () if expected.answer else self._openers
        while (yield from reader.relay(openers, parts.text.append)):
            yield from self._read_run(reader, parts, expected, self.runs)

    def _read_run(
        self,
        reader: Reader,
        parts: Parts,
        expected: Expected,
        runs: Collection[Run],
        bare: bool = False,
    ) -> Reading[None]:
        # Under a grammar, text may begin with a bracket, so a bare run must be just as enforced.
        exact, before = bare and expected.constrained, parts.calls
        while True:
            if not exact or parts.calls > before:
                yield from self._skip_fillers(reader, after_call=parts.calls > before)
            start = yield from reader.peek()
            syntax = next((run.syntax for run in runs if run.syntax.first.match(start)), None)
            if not (syntax and (yield from syntax.read(reader, parts, expected))):
                break
            reader.release()
        # If a call is required, this is one that was cut short.
        parts.text.append("" if (text := reader.release()) and expected.required else text)

    def _skip_fillers(self, reader: Reader, after_call: bool) -> Reading[None]:
        """What closes a call is dropped with it. From an opener on, they wait for the next."""
        while True:
            yield from reader.span(SPACE)
            if after_call:
                reader.release()
            if not (filler := (yield from reader.accept(*self._fillers))):
                return
            after_call = after_call and filler not in (*self._openers, "[")

    def rule(self, lark: Lark, expected: Expected, not_starting: list[str]) -> str:
        options = [run.rule(lark, expected) for run in self.runs]
        if expected.required:
            return either(options)
        if expected.answer:
            return either([lark.answer(expected.answer), *options])

        brackets = {run.bracket for run in self.runs if run.bracket}
        unbracketed = [rf"\s*{any_of(sorted(brackets))}"] if brackets else []
        text = lark.text(self._openers, not_starting + unbracketed)
        options = [run.rule(lark, expected, "" if run.bracket else text) for run in self.runs]
        # The bracket is a lexeme of its own, so that what follows it can decide.
        calls = [r'\s*"(name|type)"', rf"{any_of(expected.tools)}\("]
        rest = lark.text(self._openers, calls)
        return either([text, *(f"{quoted(each)} {rest}" for each in sorted(brackets)), *options])
