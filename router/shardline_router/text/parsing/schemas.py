"""What a JSON schema says about arguments that a model writes in some syntax other than JSON."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic_core import from_json

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANNOTATION = re.compile(
    r"title|description|default|examples|deprecated|definitions|\$(comment|schema|id|defs)|x-.*"
)
# What a literal is made of. Python's parser takes more than linear time over some other code.
_LITERAL = re.compile(
    r"""(?:[\s\[\]{}(),:.+-]|\d[\w.]*|True|False|None|\\\n|\#[^\n]*"""
    r"""|[rRuU]?('''|\"\"\"|'|")(?:\\.|(?!\1)[^\\])*+\1)*+""",
    re.DOTALL,
)
_COMBINERS = "anyOf", "oneOf", "allOf"
_MOST_PROPERTIES = 64  # A rule of llguidance's has that many bits to note which it has had.
_MOST_STEPS = 64  # through references and unions, which may go round in circles


@dataclass(frozen=True)
class Schema:
    """A part of a tool's schema. It comes from a client, so any keyword may hold anything."""

    given: Any
    root: dict[str, Any]

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """Those that constrain a value, after any reference that stands alone."""
        node, seen = _dict(self.given), set[int]()
        while len(seen) < _MOST_STEPS:
            seen.add(id(node))
            keywords = {key: value for key, value in node.items() if not _ANNOTATION.fullmatch(key)}
            target = self._follow(keywords["$ref"]) if keywords.keys() == {"$ref"} else None
            if target is None or id(target) in seen:
                break
            node = target
        return keywords

    def part(self, given: Any) -> "Schema":
        return Schema(given, self.root)

    def of(self, key: str) -> "Schema":
        keywords = self.keywords
        return self.part(
            _dict(keywords.get("properties")).get(key, keywords.get("additionalProperties"))
        )

    def properties(self) -> tuple[list[str], list[str]] | None:
        """The required and the optional ones, if they are all that there is to enforce."""
        keywords = self.keywords
        declared, required = _dict(keywords.get("properties")), _list(keywords.get("required"))
        plain = keywords.keys() <= {"type", "properties", "required", "additionalProperties"}
        closed = declared or keywords.get("additionalProperties") is False
        known = all(isinstance(key, str) and key in declared for key in required)
        if not (plain and closed and known and len(declared) <= _MOST_PROPERTIES):
            return None
        optional = [key for key in declared if key not in required and declared[key] is not False]
        return [*dict.fromkeys(required)], optional

    @property
    def is_any_object(self) -> bool:
        free = {"type": "object", "properties": {}, "required": [], "additionalProperties": True}
        return all(key in free and value == free[key] for key, value in self.keywords.items())

    def strings(self) -> tuple[list[str] | None, bool] | None:
        """For any string (None) or one of a list, and perhaps null. Otherwise None."""
        keywords = self.keywords
        options = [keywords]
        if keywords.keys() == {"anyOf"}:
            options = [self.part(option).keywords for option in _list(keywords["anyOf"])]
        elif keywords.get("type") in (["string", "null"], ["null", "string"]):
            options = [keywords | {"type": "string"}] + [{"type": "null"}] * (len(keywords) == 1)
        nullable = {"type": "null"} in options
        match [option for option in options if option != {"type": "null"}]:
            case [{"type": "string"} as only] if len(only) == 1:
                return None, nullable
            case [{"enum": [_, *_] as values} as only] if only.keys() <= {"type", "enum"}:
                named = all(isinstance(value, str) for value in values)
                if named and only.get("type", "string") == "string":
                    return values, nullable
        return None

    def types(self) -> set[str]:
        types, nodes = set[str](), [_dict(self.given)]
        for node in nodes:
            declared = node.get("type")
            types.update(t for t in _list(declared) or [declared] if isinstance(t, str))
            values = [node["const"]] if "const" in node else _list(node.get("enum"))
            types.update(_TYPES[kind] for kind in set(map(type, values)))
            inner = [self._follow(node.get("$ref"))]
            inner += (o for key in _COMBINERS for o in _list(node.get(key))[:_MOST_STEPS])
            for each in inner:
                if len(nodes) < _MOST_STEPS and _dict(each) and all(each is not n for n in nodes):
                    nodes.append(each)
        return types | {"integer"} if "number" in types else types

    def typed(self, text: str) -> Any:
        """The value of text that has no quotes to say whether it is a string."""
        types = self.types()
        if types == {"string"}:
            return text
        if "string" not in types and "integer" in types:
            text = re.sub(r"\A(\s*-?)0+(?=\d)", r"\1", text)
        with suppress(ValueError):
            value = literal(text) if types else from_json(text, allow_inf_nan=False)
            kind = _TYPES.get(type(value))
            if kind and ("string" not in types or kind in types - {"string"}):
                return value
        return text

    def alone(self) -> Any:
        """As a schema of its own, with its references still good."""
        if self.given is self.root or '"$ref"' not in json.dumps(self.given):
            return self.given
        root = {key: value for key, value in self.root.items() if key not in ("$id", "$schema")}
        text = json.dumps(_dict(self.given) | {"$defs": {"root": root}})
        return json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))

    def _follow(self, reference: object) -> Any:
        anchor, *path = str(reference).split("/")
        node: Any = self.root if anchor == "#" else None
        for step in path:
            node = _dict(node).get(step.replace("~1", "/").replace("~0", "~"))
        return node if isinstance(node, dict) else None


def literal(text: str) -> Any:
    """JSON, or Python's spelling of it, which templates fall into."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if not _LITERAL.fullmatch(text):
        raise ValueError("not a literal")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    except (SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        raise ValueError("not a literal") from None


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
