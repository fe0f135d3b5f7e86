"""The syntaxes of one call whose arguments are JSON."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardline_router.text.parsing.expected import Expected, Tool
from shardline_router.text.parsing.lark import Lark, Word, quoted
from shardline_router.text.parsing.parts import Parts
from shardline_router.text.parsing.reader import NAME, Reader, Reading

_HEAD = re.compile(
    r'\{\s*(?:"type": ?"function",\s*)?"name": ?"([\w.-]+)",\s*"(?:arguments|parameters)": ?'
)
_NO_BRACE = re.compile("[^{}]")
_LONGEST_HEAD = 160
_INDENT = r"[ \n]{0,9}"


class CallObject:
    """`{"name": "weather", "arguments": {...}}`"""

    first = re.compile(r"\{")
    markers = ()

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[bool]:
        if expected.constrained:
            head = _HEAD.fullmatch(
                reader.take() + (yield from reader.span(_NO_BRACE, _LONGEST_HEAD))
            )
            found = head and (yield from read_arguments(head[1], reader, parts, expected))
            if found:
                yield from reader.expect("}")
            return bool(found)
        match loads((yield from reader.nested())):
            case {"name": str(name), **rest} if name in expected.tools:
                # With other keys and no arguments, it is some object that merely has a name.
                absent: object = None if rest.keys() - {"type", "id"} else {}
                arguments = rest.get("arguments", rest.get("parameters", absent))
                arguments = loads(arguments) if isinstance(arguments, str) else arguments
                return add_call(parts, name, arguments)
        return False

    def rule(self, lark: Lark, tool: Tool) -> str:
        # In JSON's own lexemes, or the lexer could not tell it from an answer in JSON.
        def key(pattern: str) -> str:
            return f'/{_INDENT}"{pattern}"/ /: ?/'

        typed = rf"""({key("type")} "\"function\"" ",")?"""
        head = (
            f'{typed} {key("name")} {quoted(quoted(tool.name))} "," {key("(arguments|parameters)")}'
        )
        return f'"{{" {head} {arguments_rule(lark, tool)} /{_INDENT}/ "}}"'


class ListedCall(CallObject):
    """For a model with no spelling of its own, just one is allowed."""

    def rule(self, lark: Lark, tool: Tool) -> str:
        head = quoted(f'{{"name": "{tool.name}", "arguments": ')
        return f'{head} {lark.json({"type": "object"} | tool.schema.root, spaced=True)} "}}"'


@dataclass(frozen=True)
class NameThenJson:
    """`weather[ARGS]{...}`, and the like."""

    before: tuple[str, ...]  # the name
    after: tuple[Word, ...]
    also_after: str = ""  # a pattern of other spellings, which are read and not enforced

    first = NAME

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.before, *(word for word in self.after if isinstance(word, str)), "[CALL_ID]"

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[bool]:
        if not (yield from reader.expect(*self.before)):
            return False
        if (name := (yield from reader.span(NAME))) not in expected.tools:
            return False
        after = (yield from reader.span(_NO_BRACE, _LONGEST_HEAD)).strip()
        words = (
            w.pattern if isinstance(w, re.Pattern) else re.escape(w.strip()) for w in self.after
        )
        pattern = self.also_after or r"\s*".join(words)
        if not re.fullmatch(pattern, after):
            return False
        return (yield from read_arguments(name, reader, parts, expected))

    def rule(self, lark: Lark, tool: Tool) -> str:
        head = f"{lark.words(*self.before)} {quoted(tool.name)} {lark.words(*self.after)}"
        return f"{head} {arguments_rule(lark, tool)}"


def read_arguments(name: str, reader: Reader, parts: Parts, expected: Expected) -> Reading[bool]:
    if name not in expected.tools or (yield from reader.peek()) != "{":
        return False
    if expected.constrained:
        parts.add_call(name)
        yield from reader.nested(emit=parts.add_arguments)
        return True
    return add_call(parts, name, loads((yield from reader.nested())))


def arguments_rule(lark: Lark, tool: Tool) -> str:
    return lark.json({"type": "object"} | (tool.schema.root if tool.strict else {}))


def add_call(parts: Parts, name: str, arguments: object) -> bool:
    """Unless the arguments are no JSON object, or have what JSON or UTF-8 cannot say."""
    if isinstance(arguments, dict):
        with suppress(ValueError, TypeError, RecursionError):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            parts.add_call(name, text.encode().decode())
            return True
    return False


def loads(text: str) -> Any:
    """None if it is not JSON. A raw newline in a string, as models write code, is let pass."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    return None
