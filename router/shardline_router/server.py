"""A router's life: bind, resolve the model, serve, drain."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import closing, suppress

from grpc import StatusCode

from shardline_protos.inference_pb2 import GetStatusResponse
from shardline_router.api.api_key import ApiKey
from shardline_router.api.grpc_server import GrpcServer
from shardline_router.api.http.server import HttpServer
from shardline_router.api.open_files import connection_limits
from shardline_router.api.sockets import join_address
from shardline_router.api.tls import load_server_tls
from shardline_router.cluster.endpoint import ShardEndpoint
from shardline_router.engine import Engine
from shardline_router.errors import RequestError
from shardline_router.heap import Heap
from shardline_router.model import resolve_model
from shardline_router.monitoring.spans import tracer
from shardline_router.settings import RouterSettings
from shardline_router.status import status_of
from shardline_router.updates.journal import Journal
from shardline_router.updates.updater import Updater

log = logging.getLogger(__name__)

# While a thread runs Python, the loop waits this long for the GIL after each system call.
_SWITCH_SECONDS = 0.0001

Observer = Callable[[RouterSettings, GetStatusResponse], None]
"""Called on each heartbeat with the settings, their ports as bound, and the status."""


async def run_router(settings: RouterSettings, observe: Observer, journal_fd: int | None) -> None:
    """Serves until SIGTERM or SIGINT, then drains. A further SIGINT cuts the drain short."""
    key = ApiKey(settings.api_key) if settings.api_key else None
    tls = load_server_tls(settings)
    connections = connection_limits(settings.max_waiting)
    grpc_server = GrpcServer(settings.host, settings.port, key, tls, connections.grpc)
    http_server = HttpServer(settings.host, settings.http_port, key, tls)
    with closing(ShardEndpoint(settings)) as endpoint:
        ports = {"port": grpc_server.port, "http_port": http_server.port}
        bound = settings.model_copy(update=ports | {"shard_endpoint": endpoint.address})
        with tracer.start_as_current_span("shardline.router.start", record_exception=False):
            journal = Journal(journal_fd)
            model = resolve_model(journal.resumed(settings), journal.updates.fixed)
            engine = Engine(model, endpoint, settings)
        updater = Updater(engine, settings, journal)

        stopping, impatient = asyncio.Event(), asyncio.Event()
        # SIGTERM can come twice unasked: from the launcher, and from a manager of the whole tree.
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, stopping.set)
        loop.add_signal_handler(
            signal.SIGINT, lambda: (impatient if stopping.is_set() else stopping).set()
        )
        await grpc_server.start(engine, updater)
        await http_server.start(engine, updater, settings.http_keep_alive, connections)
        gc.freeze()  # A full collection of all that was imported would stall every stream.
        gc.enable()
        sys.setswitchinterval(_SWITCH_SECONDS)
        heap = Heap()
        log.info(
            "listening for gRPC on %s, for HTTP on %s and for shards on %s",
            join_address(bound.host, bound.port),
            join_address(bound.host, bound.http_port),
            bound.shard_endpoint,
        )

        async def publish() -> None:
            while True:
                await engine.changed.wait()
                engine.changed.clear()
                await grpc_server.set_serving(engine.serving)
                observe(bound, status_of(engine))
                heap.trim_if_grown(engine.memory.used)

        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(engine.run()), tasks.create_task(publish())]
            await stopping.wait()
            await _drain(engine, settings.drain_timeout, impatient)
            # The grace is for last messages to leave. A health watch would use all of a longer one.
            await asyncio.gather(grpc_server.stop(grace=1), http_server.stop())
            for task in background:
                task.cancel()


async def _drain(engine: Engine, timeout: float, impatient: asyncio.Event) -> None:
    engine.drain()
    if engine.open_streams:
        log.info("draining %d stream(s), for at most %g s", engine.open_streams, timeout)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while engine.open_streams and not impatient.is_set():
                await asyncio.sleep(0.02)
    message = "the router stopped before this stream ended (--drain-timeout)"
    engine.fail_all(RequestError(message, StatusCode.UNAVAILABLE))
