"""`propertyNames`, said with `properties` and `patternProperties`."""

from collections.abc import Collection
from typing import Any

from shardline_router.text.constraints import Unenforceable, formats
from shardline_router.text.constraints.document import Document, Json, as_dict, as_list, keywords
from shardline_router.text.constraints.patterns import found, matches, plain_pattern, plain_patterns
from shardline_router.text.constraints.regexes import escape

_MOST_LISTED = 256  # As properties, none can be written twice. More are cheaper as a pattern.


def without_property_names(own: Json, document: Document) -> Json | bool:
    """False if no object is valid."""
    own = dict(own)
    names = document.resolve(own.pop("propertyNames"))
    if not (conditions := _conditions(names, document)):
        return own
    rule = "^" + "".join(map(found, conditions))
    declared, patterned = as_dict(own.get("properties")), as_dict(own.get("patternProperties"))
    others = own.get("additionalProperties", not patterned)
    required = [name for name in as_list(own.get("required")) if isinstance(name, str)]
    listed = _spelled(document.values(names) or ())
    is_bare_list = _is_enum(names) and len(conditions) == 1

    def allows(name: str) -> bool:
        return name in listed if is_bare_list else matches(rule, name)

    def schema_of(name: str) -> Any:
        parts = [declared[name]] if name in declared else []
        parts += (schema for pattern, schema in patterned.items() if matches(pattern, name))
        return {"allOf": parts} if parts[1:] else parts[0] if parts else others

    if not all(map(allows, required)):
        return False
    # llguidance can bound the number of names that match a pattern, but not of optional ones.
    is_capped = "maxProperties" in own and own.get("minProperties", 0) in (0, 1)
    are_few = 0 < len(listed) <= _MOST_LISTED and not is_capped
    known = dict.fromkeys([*declared, *(listed if are_few else ()), *required])
    own["properties"] = {name: schema_of(name) for name in known if allows(name)}
    own["patternProperties"], own["additionalProperties"] = {}, False
    if not are_few:
        for pattern, schema in patterned.items():
            own["patternProperties"][_one_pattern([*conditions, pattern])] = schema
        if others is not False:
            unclaimed = [f"^{found(pattern, False)}" for pattern in patterned]
            if declared and others is not True:
                unclaimed.append(f"^(?!{_any_of(declared)})")
            own["patternProperties"][_one_pattern(conditions + unclaimed)] = others
    return own


def _is_enum(node: Any) -> bool:
    return not {"enum", "const"}.isdisjoint(keywords(node))


def _spelled(values: Any) -> dict[str, None]:
    """For keys that are an IntEnum, pydantic lists numbers, and means their digits."""
    return dict.fromkeys(str(value) for value in values if type(value) in (str, int))


def _any_of(names: Collection[str]) -> str:
    return f"^(?:{'|'.join(map(escape, names))})$" if names else "(?!)"


def _one_pattern(conditions: list[str]) -> str:
    if len(conditions) == 1 and len(plain := plain_patterns(conditions[0])) == 1:
        return plain[0]
    return plain_pattern("^" + "".join(map(found, conditions)))


def _conditions(node: Any, document: Document) -> list[str]:
    """Patterns that a name must match all of."""
    if node is False:
        return [r"[^\s\S]"]
    if node is not True and not isinstance(node, dict):
        raise Unenforceable("it is not a schema")
    own, conditions = keywords(node), []
    least, most = own.pop("minLength", 0), own.pop("maxLength", "")
    if least or most != "":
        conditions.append(rf"^[\s\S]{{{least},{most}}}$")
    for key, value in own.items():
        match key, value:
            case "type", _:
                if "string" not in (as_list(value) or [value]) and not _is_enum(own):
                    raise Unenforceable(f"its type is {value!r:.100}, but a name is a string")
            case ("enum", list()) | ("const", _):
                conditions.append(_any_of(_spelled(value if key == "enum" else [value])))
            case "pattern", str():
                conditions.append(value)
            case "format" | "contentEncoding", str():
                # zod gives its own definition of a format as a pattern.
                if value not in formats.ANY_TEXT and "pattern" not in own:
                    if value not in formats.PATTERNS:
                        raise Unenforceable(f"the {key} {value!r:.100} is not known")
                    conditions.append(formats.PATTERNS[value])
            case "$ref", _:
                conditions += _conditions(document.follow(value), document)
            case "allOf", list():
                conditions += (each for part in value for each in _conditions(part, document))
            case "anyOf", [_, *_]:
                options = ("".join(map(found, _conditions(part, document))) for part in value)
                conditions.append(f"^(?:{'|'.join(options)})")
            case "not", _:
                conditions.append(f"^(?!{''.join(map(found, _conditions(value, document)))})")
            case _:
                raise Unenforceable(f"it has {key}")
    return conditions
