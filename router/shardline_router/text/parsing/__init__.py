"""Divides a model's output into its thought, its answer and its calls."""

from dataclasses import dataclass

from shardline_router.text.tool_calls import FORMATS, CallFormat, format_of
from shardline_router.text.tool_calls import ToolUse as Parsing

TOOL_CALL_PARSERS = ("auto", *FORMATS)
REASONING_PARSERS = ("auto", "none")


@dataclass(frozen=True)
class OutputFormat:
    calls: CallFormat | None
    end_tokens: tuple[str, ...] = ()


def output_format(tool_call_parser: str, reasoning_parser: str, template: str) -> OutputFormat:
    return OutputFormat(FORMATS.get(tool_call_parser) or format_of(template))


__all__ = ["REASONING_PARSERS", "TOOL_CALL_PARSERS", "OutputFormat", "Parsing", "output_format"]
