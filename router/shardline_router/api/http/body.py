"""Reads a request's bytes, and weighs them before any time or memory goes on parsing them."""

import asyncio
import time
from bisect import bisect_left
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardline_router.errors import RequestError
from shardline_router.limits import MAX_MESSAGE_BYTES, MAX_SECONDS_STALLED
from shardline_router.memory import CALL_BYTES, COPIES, TOKEN_BYTES, Claim, MemoryBudget

MAX_VALUES = 3_000_000  # A body that is full of token ids has about as many.
MAX_STRINGS_AND_CONTAINERS = 500_000  # A bias for each token of any vocabulary is under this.

_SHORT = 64 << 10  # bytes
_CLASSES = {1 << 20: 16, MAX_MESSAGE_BYTES: 2}  # by their longest body, how many are read at once
_READ_AHEAD = 384 << 10  # the most of a waiting body that uvicorn takes from the socket
_PATIENCE = 0.1  # seconds for which a sender may fall behind and keep its turn
_LEAST_RATE = 10 << 20  # bytes a second
_OBJECT_BYTES = 256


class HttpClaims:
    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app, self._budget = app, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_drain(message: Message) -> None:
            """uvicorn waits for the client before a write, so nothing would wait for the last."""
            if len(message.get("body", b"")) > _SHORT and not message.get("more_body"):
                claim.until_queued.close()
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        with self._budget.claim() as claim:
            await self._app(scope, receive, send_and_drain)


class BodyReader:
    """Long bodies take turns until they are queued or refused, and wait in their sockets."""

    def __init__(self) -> None:
        self._turns = [asyncio.Semaphore(count) for count in _CLASSES.values()]

    async def read(self, scope: Scope, receive: Receive, claim: Claim) -> bytearray:
        announced = int(Headers(scope=scope).get("content-length", 0))
        _check_size(announced)
        claim.grow(CALL_BYTES)
        data, turn, patience = bytearray(), None, _PATIENCE
        while True:
            size = max(announced, len(data))  # A chunked body announces no length.
            if size > _SHORT and (due := self._turns[bisect_left([*_CLASSES], size)]) is not turn:
                claim.until_queued.close()
                with claim.holding(_READ_AHEAD):
                    await due.acquire()
                claim.until_queued.callback((turn := due).release)
                patience = _PATIENCE
            began = time.monotonic()
            if not (message := await _next(receive, patience)):
                claim.until_queued.close()
                message, turn = await _next(receive, MAX_SECONDS_STALLED), None
            if not message:
                raise HTTPException(408, f"none of the body came for {MAX_SECONDS_STALLED} s")
            if message["type"] != "http.request":
                raise RequestError("the body was cut short")
            data += (chunk := message.get("body", b""))
            patience = min(
                patience + len(chunk) / _LEAST_RATE - time.monotonic() + began, _PATIENCE
            )
            _check_size(len(data))
            claim.grow(COPIES * len(chunk))
            if not message.get("more_body"):
                return data


def weigh(data: bytearray) -> int:
    """About how much more than its bytes this JSON needs once it is parsed."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    objects, values = unescaped.count(b'"') // 2, 0
    if objects <= MAX_STRINGS_AND_CONTAINERS:
        outside = b"".join(unescaped.split(b'"')[::2])
        objects += outside.count(b"[") + outside.count(b"{")
        values = outside.count(b",")
    if objects > MAX_STRINGS_AND_CONTAINERS:
        raise RequestError(
            f"the body has at least {objects:,} strings, arrays and objects; "
            f"the limit is {MAX_STRINGS_AND_CONTAINERS:,}"
        )
    if values > MAX_VALUES:
        raise RequestError(f"the body has {values:,} values; the limit is {MAX_VALUES:,}")
    return objects * _OBJECT_BYTES + values * TOKEN_BYTES


async def _next(receive: Receive, seconds: float) -> Message | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await receive()
    return None


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_MESSAGE_BYTES:,} bytes")
