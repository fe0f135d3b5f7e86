"""A config's values as they were meant, where a script or a person wrote them in another type.

Transformers checks only the fields that it declares. Elsewhere "false" would count as true.
"""

import json
import re
from typing import Any

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d+)?(e[-+]?\d{1,2})?")
_TEXT_FIELD = re.compile(r"^_|version|revision|name|label|modules")  # where "4.0" is no number
# YaRN's mscale_all_dim is a factor.
_COUNT_FIELD = re.compile(
    r"^(n|num|d)_|bits$|_(ids?|size|(?<!all_)dim|rank|len|length|window|k|tp)$"
    r"|_(embeddings|tokens|layers|heads|experts)$"
)


def retyped(fields: dict[str, Any]) -> dict[str, Any]:
    """Unquotes numbers and booleans, at any depth, and makes ids and sizes such as 2.0 whole."""
    return {name: _retyped(name, value) for name, value in fields.items()}


def _retyped(name: str, value: Any) -> Any:
    if _TEXT_FIELD.search(name):
        return value
    if isinstance(value, dict):
        return retyped(value)
    if isinstance(value, list):
        return [_retyped(name, item) for item in value]
    if isinstance(value, str):
        word = value.strip().lower()
        value = json.loads(word) if word in ("true", "false") or _NUMBER.fullmatch(word) else value
    is_count = isinstance(value, float) and value.is_integer() and _COUNT_FIELD.search(name)
    return int(value) if is_count else value
