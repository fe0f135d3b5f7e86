"""What a JSON schema says, once its references are followed. Any keyword may hold anything."""

from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

ENFORCED = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "const", "enum", "type"),
    *("items", "additionalItems", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    *("properties", "additionalProperties", "patternProperties", "propertyNames", "required"),
    *("minProperties", "maxProperties"),
    *("minLength", "maxLength", "pattern", "format", "contentEncoding"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
REFUSED = {
    *("if", "then", "else", "contains", "minContains", "maxContains", "contentSchema"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_MOST_STEPS = 16  # through references and unions, which may go round in circles
_MOST_INTEGERS = 1024


class ScopedError(Exception):
    """The schema has references that only `$id` or `$anchor` can explain."""


def keywords(node: Any) -> Json:
    """Those that constrain a value."""
    return {key: value for key, value in as_dict(node).items() if key in ENFORCED or key in REFUSED}


def as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def may_be(node: Json, kind: str) -> bool:
    declared = node.get("type", kind)
    return declared == kind or kind in as_list(declared)


class Document:
    def __init__(self, root: Json) -> None:
        self.root = root

    def follow(self, reference: object) -> Any:
        anchor, *path = unquote(str(reference)).split("/")
        if anchor != "#":
            raise ScopedError
        node: Any = self.root
        for step in path:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = as_dict(node).get(step.replace("~1", "/").replace("~0", "~"))
            self.check_scope(node)
        return node

    def check_scope(self, node: Any) -> None:
        if node is not self.root and isinstance(as_dict(node).get("$id"), str):
            raise ScopedError

    def resolve(self, node: Any) -> Any:
        """Through references that stand alone."""
        for _ in range(_MOST_STEPS):
            own = keywords(node)
            if own.keys() == {"$ref"}:
                node = self.follow(own["$ref"])
            elif own.keys() == {"allOf"} and len(as_list(own["allOf"])) == 1:
                (node,) = own["allOf"]
        return node

    def options(self, node: Any) -> list[Any]:
        """Those of a union that stands alone."""
        own = keywords(self.resolve(node))
        return as_list(*own.values()) if own.keys() in ({"anyOf"}, {"oneOf"}) else []

    def values(self, node: Any, steps: int = _MOST_STEPS) -> list[Any] | None:
        """If they are few, a list with all that are valid. It may have others too."""
        own = keywords(self.resolve(node))
        if "const" in own or "enum" in own:
            return [own["const"]] if "const" in own else as_list(own["enum"])
        match own.get("type"), _integers(own):
            case "boolean", _:
                return [False, True]
            case "null", _:
                return [None]
            case "integer", range() as integers:
                return [*integers]
        found = [self.values(option, steps - 1) for option in self.options(node) if steps]
        return [v for each in found for v in each or ()] if found and None not in found else None


def _integers(own: Json) -> range | None:
    low = own.get("minimum", own.get("exclusiveMinimum"))
    high = own.get("maximum", own.get("exclusiveMaximum"))
    if isinstance(low, int) and isinstance(high, int) and high - low < _MOST_INTEGERS:
        return range(low, high + 1)
    return None
