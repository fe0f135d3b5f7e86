"""The values that vLLM takes as text on a command line, and as they are in Python."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardline.vllm.errors import FlagError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")


def json_object(flag: object, value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise FlagError(f"{flag} is not JSON: {error}") from None
    if not isinstance(parsed, Mapping):
        raise FlagError(f"{flag} must be a JSON object")
    return dict(parsed)


def size(value: object) -> object:
    """32k is 32,000 and 32K is 32,768. Anything else stays as it is."""
    if not (isinstance(value, str) and (match := _SIZE.fullmatch(value.strip()))):
        return value
    number, unit = filter(None, match.groups())
    factor: int = (1000 if unit.islower() else 1024) ** ("kmgt".index(unit.lower()) + 1)
    return round(float(number[:30]) * factor)
