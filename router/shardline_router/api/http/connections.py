"""Accepts no more connections than there are descriptors for, and keeps some for the probes.

The rest wait in the kernel's backlog. Left to itself, the event loop would accept and reset them.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext
from typing import Any

from grpc import StatusCode
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from shardline_router.api.access import PROBED_PATHS
from shardline_router.api.http.errors import error_response
from shardline_router.api.open_files import ConnectionLimits
from shardline_router.errors import RequestError
from shardline_router.monitoring.monitor import Monitor

log = logging.getLogger(__name__)

_BACKLOG = 4096
_SPARE_SHARE = 8  # One connection in this many is left for probes and refusals.
_IDLE_ENOUGH = 1  # seconds without a request, after which a connection gives way to a new one
_HANDSHAKE_SECONDS = 10
_LOG_EVERY = 10  # seconds


class Connection(H11Protocol):
    """Always h11's, which unlike httptools' bounds the size of the headers."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.closed, self._answered = asyncio.Event(), time.monotonic()

    @property
    def idle_seconds(self) -> float:
        is_busy = not self.transport or (self.cycle and not self.cycle.response_complete)
        return 0 if is_busy else time.monotonic() - self._answered

    def on_response_complete(self) -> None:
        self._answered = time.monotonic()
        self.cycle.body = bytearray()  # what had come of one that was refused unread
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        super().connection_lost(error)


class Acceptor:
    def __init__(self, new: Callable[[], Connection], tls: SSLContext | None, limit: int) -> None:
        self._new, self._tls, self._limit = new, tls, limit
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._has_room = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        while True:
            await _readable(listener)
            if len(self._open) >= self._limit:
                await self._make_room()
            with suppress(BlockingIOError, ConnectionError):
                while len(self._open) < self._limit:
                    await self._accept(listener)

    async def _accept(self, listener: socket.socket) -> None:
        try:
            accepted, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            raise
        except OSError as error:
            log.warning("cannot accept an HTTP connection: %s", error.strerror)
            await asyncio.sleep(1)
        else:
            connection = self._new()
            self._open[connection] = asyncio.create_task(self._keep(connection, accepted))

    async def _keep(self, connection: Connection, accepted: socket.socket) -> None:
        tls: dict[str, Any] = {"ssl": self._tls, "ssl_handshake_timeout": _HANDSHAKE_SECONDS}
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, accepted, **tls if self._tls else {}
            )
            await connection.closed.wait()
        except OSError:  # a handshake that failed
            accepted.close()
        finally:
            del self._open[connection]
            self._has_room.set()

    async def _make_room(self) -> None:
        idle = [each for each in self._open if each.idle_seconds > _IDLE_ENOUGH]
        idle.sort(key=lambda connection: -connection.idle_seconds)
        for connection in idle[: self._limit // _SPARE_SHARE or 1]:
            connection.transport.abort()
        self._has_room.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_ENOUGH / 4):
                await self._has_room.wait()


class CrowdGuard:
    """Refuses the requests that would take the last connections, and closes theirs."""

    def __init__(self, app: ASGIApp, limits: ConnectionLimits, monitor: Monitor) -> None:
        self._app, self._monitor = app, monitor
        self._limit, self._cause = limits.http - limits.http // _SPARE_SHARE, limits.cause
        self._open, self._quiet_until = 0, 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._open >= self._limit and scope["path"] not in PROBED_PATHS:
            await self._refuse(scope, receive, send)
            return
        self._open += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._open -= 1

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = f"{self._open:,} HTTP requests are open, which is the limit ({self._cause})"
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_EVERY
            log.warning("refusing requests: %s", message)
        code = StatusCode.RESOURCE_EXHAUSTED
        self._monitor.metrics.refusals.labels(code.name).inc()
        with suppress(TimeoutError):  # To close with the body unread would reset the connection.
            async with asyncio.timeout(_IDLE_ENOUGH):
                while (await receive()).get("more_body"):
                    pass
        response = error_response(RequestError(message, code), scope["path"])
        response.headers["connection"] = "close"
        await response(scope, receive, send)


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)
