"""Divides a model's output into its thought, its answer and its calls, and writes their grammar."""

from shardline_router.text.parsing.expected import Expected, OutputFormat, Thought, Tool
from shardline_router.text.parsing.formats import (
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    output_format,
)
from shardline_router.text.parsing.parser import Parser, Parsing
from shardline_router.text.parsing.parts import Parts

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "Expected",
    "OutputFormat",
    "Parser",
    "Parsing",
    "Parts",
    "Thought",
    "Tool",
    "output_format",
]
