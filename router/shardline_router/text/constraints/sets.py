"""`uniqueItems`. No grammar can remember what it has written, so every valid array is listed."""

import math
import operator
from itertools import combinations, permutations
from typing import Any

from shardline_router.text.constraints import Unenforceable
from shardline_router.text.constraints.document import Document, Json, as_list, keywords, may_be

MAX_SETS = 1024
_MOST_IN_ANY_ORDER = 128  # arrays. Past that, each set comes only in the order of its schema.
_NOT_LISTED = "its items must come from a short list, such as an enum"

_SPENT = {"type", "items", "minItems", "maxItems", "uniqueItems"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def without_unique_items(own: Json, document: Document) -> Json:
    least, most = own.get("minItems", 0), own.get("maxItems", math.inf)
    if not own["uniqueItems"] or most in (0, 1):
        return own
    if "prefixItems" in own or not isinstance(least, int) or not isinstance(most, int | float):
        raise Unenforceable(_NOT_LISTED)
    # In JSON, as in Python, 1.0 is 1. But true is not.
    unique = {(type(value) is bool, value): value for value in _members(own.get("items"), document)}
    values = [*unique.values()]
    sizes = range(max(least, 0), int(min(most, len(values))) + 1)
    for count, arrange, limit in (
        (math.perm, permutations, _MOST_IN_ANY_ORDER),
        (math.comb, combinations, MAX_SETS),
    ):
        if len(sizes) <= limit and sum(count(len(values), size) for size in sizes) <= limit:
            arrays = [list(each) for size in sizes for each in arrange(values, size)]
            listed = {"enum": [*arrays, *[None] * may_be(own, "null")]}
            # llguidance would take far longer to intersect each array with the keywords it came of.
            rest = {key: value for key, value in own.items() if key not in _SPENT}
            return rest | {"allOf": [*as_list(own.get("allOf")), listed]}
    raise Unenforceable(
        f"its {len(values):,} values make more than the limit of {MAX_SETS:,} sets; lower maxItems"
    )


def _members(node: Any, document: Document) -> list[Any]:
    own = keywords(document.resolve(node))
    if own.keys() == {"anyOf"}:
        return [value for option in as_list(own["anyOf"]) for value in _members(option, document)]
    values = document.values(own)
    others = own.keys() - {"type", "const" if "const" in own else "enum", *_BOUNDS}
    if values is None or others or any(type(value) not in _TYPES for value in values):
        raise Unenforceable(_NOT_LISTED)
    return [value for value in values if _fits(value, own)]


def _fits(value: Any, own: Json) -> bool:
    if type(value) not in (int, float):
        return may_be(own, _TYPES[type(value)])
    if any(type(own[key]) not in (int, float) for key in own.keys() & _BOUNDS):
        raise Unenforceable("the bounds of its items must be numbers")
    is_within = all(holds(value, own[key]) for key, holds in _BOUNDS.items() if key in own)
    return is_within and (may_be(own, "number") or may_be(own, _TYPES[type(value)]))
