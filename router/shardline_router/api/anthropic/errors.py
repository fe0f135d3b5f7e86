"""A failure in Anthropic's shape."""

import re
from typing import Any

from shardline_router.errors import CONTEXT_LENGTH_EXCEEDED

_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(status: int, message: str, code: str | None) -> dict[str, Any]:
    if code == CONTEXT_LENGTH_EXCEEDED:
        message = _too_long(message)
    kind = _KINDS.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _too_long(message: str) -> str:
    """Clients know this error by its words, and read from its numbers how much to compact."""
    if sizes := re.search(r"has (?:about )?([\d,]+) tokens; the limit is ([\d,]+)", message):
        tokens, limit = (int(size.replace(",", "")) for size in sizes.groups())
        return f"prompt is too long: {tokens} tokens > {limit - 1} maximum ({message})"
    return f"prompt is too long: {message}"
