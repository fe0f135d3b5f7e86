"""The two ways that an answer leaves: as server-sent events, or whole."""

import json
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Send

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Outlet:
    """Sending waits for a slow client, whose output then gathers in its `Stream`."""

    def __init__(self, send: Send) -> None:
        self.started = False  # Until then, an error can have a status of its own.
        self._send = send

    async def send_events(self, events: bytes, last: bool = False) -> None:
        await self._send_part(_EVENT_HEADERS, events, last)

    async def send_whole(self, body: bytes) -> None:
        await self._send_part(Response(body, media_type="application/json").raw_headers, body, True)

    async def _send_part(self, headers: list[tuple[bytes, bytes]], body: bytes, last: bool) -> None:
        if not self.started:
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self.started = True
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def event(payload: dict[str, Any]) -> bytes:
    data = to_json(payload)
    if not data.isascii():  # Some clients split lines at U+2028 and the like, unless it is escaped.
        data = json.dumps(payload, separators=(",", ":")).encode()
    return b"data: %b\n\n" % data


def named_event(payload: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), event(payload))
