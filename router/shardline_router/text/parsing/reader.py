"""Text that arrives in pieces, for parsers that read it as if it were all there.

A parser is a generator, which yields when it needs more. So what it makes of a text cannot depend
on where the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE, NAME = re.compile(r"\s"), re.compile(r"[\w.-]")


class Reader:
    def __init__(self) -> None:
        self.taken: list[str] = []  # read, and still to become text if it turns out to be no call
        self._text, self._at, self._ended = "", 0, False

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def take(self, count: int = 1) -> str:
        self.taken.append(text := self._text[self._at : self._at + count])
        self._at += count
        return text

    def release(self) -> str:
        """Forgets what has been taken, and returns it."""
        text, self.taken = "".join(self.taken), []
        return text

    def accept(self, *literals: str) -> Reading[str]:
        """Takes the first of them that comes next, if any does."""
        for literal in literals:
            if (yield from self.sees(literal)):
                return self.take(len(literal))
        return ""

    def expect(self, *words: str) -> Reading[bool]:
        """Takes them all, in order, with any whitespace before each."""
        for word in filter(str.strip, words):
            yield from self.span(SPACE)
            if not (yield from self.accept(word)):
                return False
        return True

    def span(self, characters: re.Pattern[str], most: int = 1 << 30) -> Reading[str]:
        start = len(self.taken)
        while len(self.taken) - start < most and characters.match((yield from self.peek())):
            self.take()
        return "".join(self.taken[start:])

    def relay(self, ends: Collection[str], emit: Emit) -> Reading[str]:
        """Passes text on as it comes, up to one of `ends`. Returns which, and leaves it unread."""
        firsts = re.compile("|".join(re.escape(end[0]) for end in ends) or "(?!)")
        while char := (yield from self.peek()):
            for end in ends:
                if end[0] == char and (yield from self.sees(end)):
                    return end
            start, found = self._at, firsts.search(self._text, self._at + 1)
            self._at = found.start() if found else len(self._text)
            emit(self._text[start : self._at])
        return ""

    def through(self, end: str, or_before: Collection[str] = ()) -> Reading[str | None]:
        """Takes all up to `end`, and that too. Returns what came before it, if it came."""
        start = len(self.taken)
        if not (found := (yield from self.relay([end, *or_before], self.taken.append))):
            return None
        text = "".join(self.taken[start:])
        self.take(len(end) if found == end else 0)
        return text

    def nested(self, stops: str = "", emit: Emit | None = None) -> Reading[str]:
        """Takes a value without parsing it: to its last bracket, or to one of `stops` after it."""
        start, depth, quote, escaped = len(self.taken), 0, "", False
        while (char := (yield from self.peek())) and (depth or quote or char not in stops):
            self.take()
            if emit:
                emit(char)
            if escaped:
                escaped = False
            elif quote:
                quote, escaped = "" if char == quote else quote, char == "\\"
            elif char in "\"'":
                quote = char
            else:
                depth += (char in "{[(") - (char in "}])")
                if depth <= 0 and not stops:
                    break
        return "".join(self.taken[start:])
