"""The limits that take only counting. They are checked before a request waits for anything."""

from collections.abc import Iterator
from typing import Any

from shardline_router.errors import FieldError
from shardline_router.text.constraints import MAX_OPTIONAL_PROPERTIES
from shardline_router.text.constraints.document import Json, as_dict, as_list

MAX_PROPERTIES = 5000  # of all objects
MAX_OBJECT_PROPERTIES = 2500
MAX_CHOICE_TEXTS = 20_000

_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples", "required"}


def check_counts(field: str, schema: Json, total: int = 0) -> int:
    """Adds its properties to the `total` of others in the same grammar."""
    for place, node in _schemas(schema):
        if not ("properties" in node or "required" in node):
            continue
        required = {name for name in as_list(node.get("required")) if isinstance(name, str)}
        names = as_dict(node.get("properties")).keys() | required
        total += len(names)
        for count, what, limit in (
            (len(names - required), "has {:,} optional properties at {}", MAX_OPTIONAL_PROPERTIES),
            (len(names), "has {:,} properties at {}", MAX_OBJECT_PROPERTIES),
            (total, "brings the properties in all to {:,} at {}", MAX_PROPERTIES),
        ):
            if count > limit:
                raise FieldError(field, f"{what.format(count, place)}; the limit is {limit:,}")
    return total


def _schemas(root: Json) -> Iterator[tuple[str, Json]]:
    pending: list[tuple[str, Any]] = [("#", root)]
    for place, node in pending:
        if not isinstance(node, dict):
            continue
        yield place, node
        for key, value in node.items():
            if key in _DATA or not isinstance(value, dict | list):
                continue
            inner = f"{place:.200}/{key:.200}"
            if isinstance(value, list):
                pending += ((f"{inner}/{index}", each) for index, each in enumerate(value))
            elif key in _MAPS:
                pending += ((f"{inner}/{name}", each) for name, each in value.items())
            else:
                pending.append((inner, value))
