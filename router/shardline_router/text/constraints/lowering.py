"""Says a JSON schema in the keywords that llguidance has.

Whatever the result allows, the schema allows too. What cannot be said so is refused, by its keyword
and its place. A keyword that holds the wrong kind of value is left for llguidance to complain of.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardline_router.text.constraints import Unenforceable, formats
from shardline_router.text.constraints.document import (
    REFUSED,
    Document,
    Json,
    ScopedError,
    as_dict,
    as_list,
    keywords,
    may_be,
)
from shardline_router.text.constraints.names import without_property_names
from shardline_router.text.constraints.patterns import plain_pattern, plain_patterns
from shardline_router.text.constraints.sets import without_unique_items
from shardline_router.text.constraints.unions import Unions

_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_TOO_LARGE, _LARGE = 1e19, 1e18  # llguidance's bounds are 64-bit integers.
_SIDES = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_DICTIONARY = {"type", "patternProperties", "minProperties", "maxProperties"}


def lower(schema: Json) -> Json:
    try:
        return _Lowering(schema).run()
    except ScopedError:  # llguidance follows those references, and refuses the keywords it lacks.
        return schema
    except RecursionError:
        raise Unenforceable("its references go round in a circle, or too deep") from None


class _Lowering:
    """References may point at parts that change or go, so all their targets move into `$defs`."""

    def __init__(self, root: Json) -> None:
        self._document = Document(root)
        self._unions = Unions(self._document)
        self._names: dict[int, str] = {}
        self._targets: deque[tuple[str, Any, str]] = deque()

    def run(self) -> Json:
        root, definitions = self._lower(self._document.root, "#"), {}
        while self._targets:
            name, target, place = self._targets.popleft()
            definitions[name] = self._lower(target, place)
        root = root if isinstance(root, dict) else {"allOf": [root]}
        return root | ({"$defs": definitions} if definitions else {})

    def _refer(self, target: Any, place: str) -> str:
        if id(target) not in self._names:
            name = self._names[id(target)] = str(len(self._names))
            self._targets.append((name, target, place))
        return f"#/$defs/{self._names[id(target)]}"

    def _lower(self, node: Any, place: str, is_part: bool = False) -> Any:
        """`is_part` if other schemas describe the same value."""
        if not isinstance(node, dict):
            return node
        self._document.check_scope(node)
        own = self._rewrite(keywords(node), place, is_part)
        if not isinstance(own, dict):
            return own
        result: Json = {}
        for key, value in own.items():
            inner = f"{place}/{key}"
            match key, value:
                case "$ref", str():
                    if (target := self._document.follow(value)) is None:
                        raise Unenforceable(f"$ref at {place:.200} leads nowhere: {value!r:.100}")
                    value = self._refer(target, value)
                case "properties" | "patternProperties", dict():
                    value = {k: self._lower(each, f"{inner}/{k}") for k, each in value.items()}
                case "allOf" | "anyOf" | "oneOf" | "items" | "prefixItems", list():
                    shared = key == "allOf" or len(own) > 1
                    value = [self._lower(v, f"{inner}/{n}", shared) for n, v in enumerate(value)]
                case "items" | "additionalItems" | "additionalProperties", _:
                    value = self._lower(value, inner)
                case _, int() | float() if _SIDES.get(key, 0) and _SIDES[key] * value > _TOO_LARGE:
                    value = _SIDES[key] * _LARGE
            result[key] = value
        return self._exclusive(result, own, place) if as_list(own.get("oneOf")) else result

    def _rewrite(self, own: Json, place: str, is_part: bool) -> Json | bool:
        """The keywords of one schema, and not of those inside it."""
        if refused := sorted(own.keys() & REFUSED):
            raise Unenforceable(f"{refused[0]} at {place:.200} is not supported")
        if "not" in own and (negated := self._document.resolve(own.pop("not"))) is not False:
            if negated is not True and (keywords(negated) or not isinstance(negated, dict)):
                raise Unenforceable(f"not at {place:.200} is supported only with an empty schema")
            return False
        if "uniqueItems" in own and may_be(own, "array"):
            with _blaming("uniqueItems", place):
                own = without_unique_items(own, self._document)
        if "propertyNames" in own and may_be(own, "object"):
            with _blaming("propertyNames", place):
                if not isinstance(named := without_property_names(own, self._document), dict):
                    return named
                own = named
        elif "patternProperties" in own and own.keys() <= _DICTIONARY and not is_part:
            own["additionalProperties"] = False  # This is how pydantic gives the pattern of keys.
        if patterned := as_dict(own.get("patternProperties")):
            with _blaming("patternProperties", place):
                own["patternProperties"] = {_for_names(p): each for p, each in patterned.items()}
        if may_be(own, "string"):
            _rewrite_string(own, place)
        for done in ("uniqueItems", "propertyNames", "contentEncoding"):
            own.pop(done, None)
        return own

    def _exclusive(self, result: Json, own: Json, place: str) -> Json:
        if "anyOf" not in result and (options := self._unions.exclusive(own["oneOf"])):
            references = [{"$ref": self._refer(option, f"{place}/oneOf")} for option in options]
            renamed = {"anyOf" if key == "oneOf" else key: value for key, value in result.items()}
            return renamed | {"anyOf": references}
        # llguidance can show some others to be exclusive, but looks behind references only if
        # there is something to intersect them with.
        has_references = any("$ref" in as_dict(option) for option in result["oneOf"])
        return {"type": _TYPES} | result if has_references and own["oneOf"][1:] else result


@contextmanager
def _blaming(keyword: str, place: str) -> Iterator[None]:
    try:
        yield
    except Unenforceable as error:
        raise Unenforceable(f"{keyword} at {place:.200}: {error}") from None


def _for_names(pattern: str) -> str:
    first, *more = plain_patterns(pattern)
    return plain_pattern(pattern) if more else first


def _rewrite_string(own: Json, place: str) -> None:
    name, encoding, patterns = own.get("format"), own.get("contentEncoding"), list[str]()
    # zod gives its own definition of a format as a pattern, or as several.
    is_defined = any("pattern" in as_dict(each) for each in [own, *as_list(own.get("allOf"))])
    if isinstance(pattern := own.get("pattern"), str):
        with _blaming("pattern", place):
            patterns += plain_patterns(pattern)
    if isinstance(name, str) and name not in formats.NATIVE:
        del own["format"]
        if name in formats.PATTERNS and not (is_defined and name == encoding):
            patterns.append(formats.PATTERNS[name])
        elif not (is_defined or name in formats.ANY_TEXT):
            raise Unenforceable(f"format at {place:.200} is {name!r:.100}, which is not known")
    if encoding in ("base64", "base64url") and not is_defined:
        patterns.append(formats.PATTERNS[encoding])
    if patterns:
        own["pattern"], *more = patterns
        if more:
            own["allOf"] = [*as_list(own.get("allOf")), *({"pattern": each} for each in more)]
