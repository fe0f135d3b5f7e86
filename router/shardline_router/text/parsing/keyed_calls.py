"""The syntaxes of one call whose arguments are not JSON: tags, Python, and Gemma's."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardline_router.text.constraints import Unenforceable
from shardline_router.text.parsing.expected import Expected, Tool
from shardline_router.text.parsing.json_calls import add_call, loads
from shardline_router.text.parsing.lark import GAP, Lark, either, quoted
from shardline_router.text.parsing.parts import Parts
from shardline_router.text.parsing.reader import NAME, Reader, Reading
from shardline_router.text.parsing.schemas import Schema, literal

_KEY = r"[\w.$@-]+"
_COMMA = "/, ?/"
_PYTHON = {"boolean": ['"True"', '"False"'], "null": ['"None"']}


@dataclass(frozen=True)
class Tags:
    """A tag for each argument. Strings have no quotes: only the schema tells one from a number."""

    after_name: str
    key: tuple[str, str]  # what opens it, and what closes it
    value: tuple[str, str]
    end: str
    padding: str = ""  # on each side of a value. With it, a model may forget to close one.

    first = NAME

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.key, *self.value, self.end

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[bool]:
        tool = expected.tools.get((yield from reader.span(NAME)))
        if not (tool and (yield from reader.expect(self.after_name))):
            return False
        arguments = {}
        while (yield from reader.expect(self.key[0])):
            key = yield from reader.through(self.key[1])
            if key is None or not (yield from reader.expect(self.value[0])):
                return False
            try:
                key = key.strip()
                arguments[key] = yield from self._read_value(reader, expected, tool, key)
            except ValueError:
                return False
        return bool((yield from reader.accept(self.end))) and add_call(parts, tool.name, arguments)

    def _read_value(self, reader: Reader, expected: Expected, tool: Tool, key: str) -> Reading[Any]:
        """Under a grammar, all but plain strings are written as JSON: a date has its quotes."""
        schema = tool.schema.of(key)
        as_json = _follows_schema(tool) and not schema.strings()
        written = (yield from reader.nested(stops="<")) if as_json else ""
        lenient = self.padding and not expected.constrained
        following = [self.padding + tag for tag in (self.key[0], self.end)] if lenient else []
        if (text := (yield from reader.through(self.value[1], following))) is None:
            raise ValueError("it is not closed")
        if as_json:
            return literal(written)
        return schema.typed(text.removeprefix(self.padding).removesuffix(self.padding))

    def rule(self, lark: Lark, tool: Tool) -> str:
        def pair(key: str, schema: Schema | None) -> str:
            opened = f"{lark.words(self.key[0])} {key} {lark.words(self.key[1])}"
            if self.value[0]:
                opened += f" {lark.words(' ', self.value[0])}"
            return f"{opened} {self._value_rule(lark, schema)} {GAP}"

        head = f"{quoted(tool.name)} {lark.words(self.after_name, ' ')}"
        return f"{head} {_pairs(lark, tool, pair, comma='')} {lark.words(self.end)}"

    def _value_rule(self, lark: Lark, schema: Schema | None) -> str:
        match schema.strings() if schema else (None, False):
            case (None, _):
                return lark.through(self.value[1])
            case (list(choices), nullable):
                value = either(map(quoted, [*choices, *["null", "None"] * nullable]))
            case _:
                value = _json_or_python(lark, schema)
        padding = quoted(self.padding)
        return f"{padding} {value} {padding} {lark.words(self.value[1])}"


class Python:
    """`weather(city="Paris")`. Not by `ast`, since a parameter may be called `from` or `-n`."""

    first = NAME
    markers = ()

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[bool]:
        name = yield from reader.span(NAME)
        if name not in expected.tools or not (yield from reader.accept("(")):
            return False
        arguments = {}
        while not (yield from reader.expect(")")):
            key = yield from reader.span(re.compile(_KEY))
            if not (key and (yield from reader.expect("="))):
                return False
            try:
                arguments[key] = literal((yield from reader.nested(stops=",)")))
            except ValueError:
                return False
            yield from reader.accept(",")
        return add_call(parts, name, arguments)

    def rule(self, lark: Lark, tool: Tool) -> str:
        def pair(key: str, schema: Schema | None) -> str:
            return f'{key} "=" {_json_or_python(lark, schema)}'

        return f'{quoted(tool.name + "(")} {_pairs(lark, tool, pair, _COMMA)} ")"'


class Gemma:
    """`call:weather{city:<|"|>Paris<|"|>}`: JSON with bare keys, and a token for quotes."""

    first = NAME
    markers = _QUOTE, _END = '<|"|>', "<tool_call|>"
    _DEEPEST = 4  # Below that, and wherever a schema is not simple, a value is plain JSON.
    _BARE = re.compile(rf"(?<![\w.$@-])(?:({_KEY})\s*:|None\b)")

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[bool]:
        if not (yield from reader.accept("call:")):
            return False
        if (name := (yield from reader.span(NAME))) not in expected.tools:
            return False
        as_json, stop = list[str](), None
        while stop not in (self._END, ""):
            start = len(reader.taken)
            stop = yield from reader.relay([*self.markers, '"'], reader.taken.append)
            bare = "".join(reader.taken[start:])
            as_json.append(self._BARE.sub(lambda key: f'"{key[1]}":' if key[1] else "null", bare))
            if stop == '"':
                as_json.append((yield from reader.nested(stops=",:}]")))
            elif reader.take(len(stop)) == self._QUOTE:
                as_json.append(json.dumps((yield from reader.through(self._QUOTE))))
        return bool(stop) and add_call(parts, name, loads("".join(as_json)))

    def rule(self, lark: Lark, tool: Tool) -> str:
        head = f'"call:" {quoted(tool.name)}'
        if not _follows_schema(tool):
            text = lark.text([self._END])
            strings = f"({text} {lark.words(self._QUOTE)})*"
            return f'{head} "{{" {strings} {lark.then(text, self._END)}'
        arguments = self._object(lark, tool.schema, 0) or lark.json(
            {"type": "object"} | tool.schema.root
        )
        return f"{head} {arguments} {lark.words(self._END)}"

    def _object(self, lark: Lark, schema: Schema, depth: int) -> str | None:
        if not (keys := schema.properties()):
            return None
        required, optional = (
            {
                key: f'{quoted(key if re.fullmatch(_KEY, key) else quoted(key))} ":" '
                + self._value(lark, schema.of(key), depth + 1)
                for key in kind
            }
            for kind in keys
        )
        return f'"{{" {lark.pairs(required, optional, _COMMA)} "}}"'

    def _value(self, lark: Lark, schema: Schema, depth: int) -> str:
        quote, keywords = lark.words(self._QUOTE), schema.keywords
        if strings := schema.strings():
            choices, nullable = strings
            text = lark.then(lark.text(self.markers), self._QUOTE)
            rest = f"{either(map(quoted, choices))} {quote}" if choices else text
            return either([f"{quote} {rest}", *['"null"', '"None"'] * nullable])
        if depth < self._DEEPEST:
            if (
                keywords.get("type") == "array"
                and keywords.keys() == {"type", "items"}
                and isinstance(keywords["items"], dict)
            ):
                item = lark.rule(self._value(lark, schema.part(keywords["items"]), depth + 1))
                return f'"[" ({item} ({_COMMA} {item})*)? "]"'
            if keywords.get("type") == "object" and (rule := self._object(lark, schema, depth)):
                return rule
        return lark.json(schema.alone())


def _follows_schema(tool: Tool) -> bool:
    return tool.strict and not tool.schema.is_any_object


def _pairs(lark: Lark, tool: Tool, pair: Callable[[str, Schema | None], str], comma: str) -> str:
    if not _follows_schema(tool):
        any_pair = lark.rule(pair(f"/{_KEY}/", None))
        return f"({any_pair} ({comma} {any_pair})*)?"
    keys = tool.schema.properties()
    if not (keys and all(re.fullmatch(_KEY, key) for kind in keys for key in kind)):
        raise Unenforceable(
            f"this model writes the arguments of {tool.name} one by one, so their schema must be "
            "just up to 64 properties with plain names"
        )
    required, optional = ({k: pair(quoted(k), tool.schema.of(k)) for k in kind} for kind in keys)
    return lark.pairs(required, optional, comma)


def _json_or_python(lark: Lark, schema: Schema | None) -> str:
    if schema is None:
        return either([lark.json({}), *_PYTHON["boolean"], *_PYTHON["null"]])
    kind = schema.keywords.get("type") if len(schema.keywords) == 1 else None
    return either([lark.json(schema.alone()), *_PYTHON.get(str(kind), ())])
