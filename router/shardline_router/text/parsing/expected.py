"""What one request expects of its output, and the two things that a format does about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from shardline_router.text.parsing.lark import Lark
from shardline_router.text.parsing.parts import Parts
from shardline_router.text.parsing.reader import Reader, Reading
from shardline_router.text.parsing.schemas import Schema


class Thought(Enum):
    """Where the prompt leaves off."""

    POSSIBLE = auto()
    OPEN = auto()
    OVER = auto()


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    strict: bool  # whether a grammar holds its arguments to the schema


@dataclass(frozen=True)
class Expected:
    thought: Thought = Thought.POSSIBLE
    tools: Mapping[str, Tool] = field(default_factory=dict)
    required: bool = False  # It must call one.
    several: bool = True
    answer: str = ""  # the grammar of its text, in Lark, unless that is free

    @property
    def constrained(self) -> bool:
        """Under a grammar every call is well formed, so it can be sent on before it is whole."""
        return bool(self.answer) or any(tool.strict for tool in self.tools.values())


class OutputFormat(Protocol):
    """How a family of models lays out a thought, an answer and calls."""

    @property
    def thinks(self) -> bool: ...

    @property
    def calls_tools(self) -> bool: ...

    @property
    def markers(self) -> frozenset[str]:
        """Models may have these as special tokens, which are otherwise left out of the text."""

    @property
    def end_tokens(self) -> tuple[str, ...]:
        """Tokens after which the model waits for a tool's result."""

    def without_tools(self) -> "OutputFormat": ...

    def with_listed_calls(self) -> "OutputFormat":
        """With calls as plain JSON, which a grammar can enforce on any model, for any schema."""

    def thought_after(self, prompt_end: str, prefill: str) -> Thought:
        """`prefill` is the start of the answer, if the client wrote one."""

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[None]: ...

    def rule(self, lark: Lark, expected: Expected) -> str:
        """Allows only what `read` will divide as expected."""
