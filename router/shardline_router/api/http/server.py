"""The HTTP listener: the APIs, and health for probes that do not speak gRPC."""

import asyncio
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from shardline_router.api.access import HttpAccess
from shardline_router.api.api_key import ApiKey, HttpGuard
from shardline_router.api.http.app import create_app
from shardline_router.api.http.body import HttpClaims
from shardline_router.api.http.connections import Acceptor, Connection, CrowdGuard
from shardline_router.api.open_files import ConnectionLimits
from shardline_router.api.sockets import listen
from shardline_router.api.tls import ServerTls
from shardline_router.engine import Engine
from shardline_router.updates.updater import Updater


class HttpServer:
    def __init__(self, host: str, port: int, key: ApiKey | None, tls: ServerTls | None) -> None:
        self._key, self._tls = key, tls
        self._socket = listen(host, port, "--http-port")
        self.port: int = self._socket.getsockname()[1]

    async def start(
        self, engine: Engine, updater: Updater, keep_alive: int, limits: ConnectionLimits
    ) -> None:
        app: ASGIApp = HttpClaims(create_app(engine, updater), engine.memory)
        app = CrowdGuard(app, limits, engine.monitor)
        config = uvicorn.Config(
            HttpAccess(HttpGuard(app, self._key) if self._key else app, engine.monitor),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=keep_alive,
            timeout_graceful_shutdown=1,
        )
        config.load()
        self._server = _EmbeddedServer(config)
        self._task = asyncio.create_task(self._server.serve(sockets=[]))
        new = partial(Connection, config, self._server.server_state, {})
        acceptor = Acceptor(new, self._tls.for_http if self._tls else None, limits.http)
        self._accepting = asyncio.create_task(acceptor.run(self._socket))

    async def stop(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()
        self._server.stopping.set()
        await self._task


class _EmbeddedServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        await self.stopping.wait()  # Uvicorn's own wakes ten times a second, even when idle.

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # Signals are the router's: health must answer while it drains.
