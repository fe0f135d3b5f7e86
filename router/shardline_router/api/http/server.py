"""The HTTP listener: the APIs, and health for probes that do not speak gRPC."""

import asyncio
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from shardline_router.api.access import HttpAccess
from shardline_router.api.api_key import ApiKey, HttpGuard
from shardline_router.api.http.app import create_app
from shardline_router.api.sockets import listen
from shardline_router.api.tls import ServerTls
from shardline_router.engine import Engine
from shardline_router.updates.updater import Updater


class HttpServer:
    def __init__(self, host: str, port: int, key: ApiKey | None, tls: ServerTls | None) -> None:
        self._key, self._tls = key, tls
        self._socket = listen(host, port, "--http-port")
        self.port: int = self._socket.getsockname()[1]

    async def start(self, engine: Engine, updater: Updater, keep_alive: int) -> None:
        app = create_app(engine, updater)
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
        config.ssl = self._tls.for_http if self._tls else None  # after `load`, which resets it
        self._server = _EmbeddedServer(config)
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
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
