"""How one request's output is to be parsed, and one stream's parser."""

from collections.abc import Callable
from dataclasses import dataclass

from shardline_router.text.parsing.expected import Expected, OutputFormat
from shardline_router.text.parsing.lark import Lark
from shardline_router.text.parsing.parts import Parts
from shardline_router.text.parsing.reader import Reader


@dataclass(frozen=True)
class Parsing:
    format: OutputFormat
    expected: Expected

    def grammar(self, special_token: Callable[[str], int | None]) -> str:
        """`special_token` gives the id of a marker that no text matches."""
        lark = Lark(special_token)
        return lark.grammar(self.format.rule(lark, self.expected))


class Parser:
    def __init__(self, parsing: Parsing, salt: bytes) -> None:
        self.parts = Parts(salt, parsing.expected.several)
        self.reasoning_tokens = 0
        self._reader = Reader()
        self._reading = parsing.format.read(self._reader, self.parts, parsing.expected)
        next(self._reading)

    def feed(self, text: str, last: bool = False) -> None:
        """Takes one token's text."""
        was_thinking = self.parts.thinking
        self._reader.feed(text, last)
        next(self._reading, None)
        self.reasoning_tokens += was_thinking or self.parts.thinking
