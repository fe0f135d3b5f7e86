"""gpt-oss's layout: a row of messages, each with a header that names its channel and recipient.

Not by `openai-harmony`, which downloads a vocabulary at start, and raises on malformed output.
"""

import re
from dataclasses import dataclass, replace

from shardline_router.text.parsing.expected import Expected, Thought, Tool
from shardline_router.text.parsing.json_calls import arguments_rule, read_arguments
from shardline_router.text.parsing.lark import Lark, either, quoted
from shardline_router.text.parsing.parts import Parts
from shardline_router.text.parsing.reader import SPACE, Emit, Reader, Reading

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_MARKERS = _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END
_UNFINISHED_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*)?")


@dataclass(frozen=True)
class Harmony:
    thinks: bool  # If not, its analysis is text.
    calls_tools: bool = True

    markers = frozenset(_MARKERS)
    end_tokens = ("<|call|>",)

    def without_tools(self) -> "Harmony":
        return replace(self, calls_tools=False)

    def with_listed_calls(self) -> "Harmony":
        return self

    def thought_after(self, prompt_end: str, prefill: str) -> Thought:
        return Thought.OVER if prefill or prompt_end.endswith(_MESSAGE) else Thought.POSSIBLE

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[None]:
        header = "" if expected.thought == Thought.OVER else (yield from _header(reader))
        spoken = set[Emit]()
        while header is not None:
            emit: Emit = parts.text.append
            if recipient := re.search(r"to=([\w.-]+)", header):
                yield from reader.span(SPACE)
                name = recipient[1].removeprefix("functions.")
                if not (yield from read_arguments(name, reader, parts, expected)):
                    emit(reader.release())
            else:
                if self.thinks and f"{_CHANNEL}analysis" in header:
                    emit, parts.thinking = parts.add_reasoning, True
                emit("\n" if emit in spoken else "")
                spoken.add(emit)
                emit("" if header else _unless_unfinished(reader.release()))
            reader.release()
            yield from reader.relay([_END, _START], emit)
            yield from reader.accept(_END)
            parts.thinking = False
            reader.release()
            header = (yield from _header(reader)) if (yield from reader.peek()) else None
        if not expected.required:
            parts.text.append(_unless_unfinished(reader.release()))

    def rule(self, lark: Lark, expected: Expected) -> str:
        text = lark.text(_MARKERS)
        answer = lark.answer(expected.answer) if expected.answer else text
        resumed = f'{lark.words(_START)} "assistant"'
        if expected.thought == Thought.OVER and not expected.required:
            return answer
        channel, message = lark.words(_CHANNEL), lark.words(_MESSAGE)
        body = f'(" "? {lark.words(_CONSTRAIN)} "json" | " " "json"?)? {message}'

        def call(tool: Tool) -> str:
            to, on = f'" " {quoted(f"to=functions.{tool.name}")}', f'{channel} "commentary"'
            return f"({to} {on} | {on} {to}) {body} {arguments_rule(lark, tool)}"

        free = not (expected.required or expected.answer)
        asides = either(['"analysis"', *['"commentary"'] * free])
        aside = f"{channel} {asides} {message} {lark.then(text, _END)} {resumed}"
        endings = [*map(call, expected.tools.values())]
        if not expected.required:
            endings.append(f'{channel} "final" {body} {answer}')
        ended = f"{lark.words(_END)} {resumed}" if expected.thought == Thought.OVER else ""
        return f"{ended} ({aside}){'*' if free else '?'} {either(endings)}"


def _header(reader: Reader) -> Reading[str | None]:
    """Empty if the message has none or ends in it, and None if the text ends in it."""
    yield from reader.span(SPACE)
    if not (yield from reader.accept(_START, _CHANNEL, "to=")):
        return ""
    if not (yield from reader.relay([_MESSAGE, _END, _START], reader.taken.append)):
        return None
    return "".join(reader.taken) if (yield from reader.accept(_MESSAGE)) else ""


def _unless_unfinished(text: str) -> str:
    return "" if _UNFINISHED_HEADER.fullmatch(text) else text
