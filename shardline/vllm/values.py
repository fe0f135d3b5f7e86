"""The values that vLLM takes as text on a command line, and as they are in Python."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardline.vllm.errors import FlagError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")
DEEPEST = 32


def json_object(flag: object, value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise FlagError(f"{flag} is not JSON: {error}") from None
    if not isinstance(parsed, Mapping):
        raise FlagError(f"{flag} must be a JSON object")
    if _is_deeper(parsed, DEEPEST):
        raise FlagError(f"{flag} is nested more than {DEEPEST} deep")
    return dict(parsed)


def check_unicode(flag: str, value: object) -> None:
    """Python reads other bytes as surrogates, which cannot be handed on to another process."""
    try:
        json.dumps(value, skipkeys=True, ensure_ascii=False, default=str).encode()
    except UnicodeError:
        raise FlagError(f"{flag} is not valid UTF-8") from None


def size(value: object) -> object:
    """32k is 32,000 and 32K is 32,768. Anything else stays as it is."""
    if not (isinstance(value, str) and (match := _SIZE.fullmatch(value.strip()))):
        return value
    number, unit = filter(None, match.groups())
    factor: int = (1000 if unit.islower() else 1024) ** ("kmgt".index(unit.lower()) + 1)
    return round(float(number[:30]) * factor)


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    inner = value.values() if isinstance(value, Mapping) else value
    return not levels or any(_is_deeper(each, levels - 1) for each in inner)
