"""grpc.health.v1 for a shard, or for all of a host's."""

import logging
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from shardline_shard.errors import StartError

log = logging.getLogger(__name__)

_Answer = health_pb2.HealthCheckResponse


class HealthServer:
    """`""` serves while the shard is in a formed group; `liveness`, for as long as it answers."""

    def __init__(self, host: str, port: int) -> None:
        self._health = health.HealthServicer()
        self.set_alive(True)
        self.set_serving(False)
        self._server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        host = f"[{host}]" if ":" in host else host
        try:
            port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise StartError(
                f"cannot listen on {host}:{port} (--host, --health-port); is it in use?"
            ) from None
        self._server.start()
        log.info("serving health on %s:%d", host, port)

    def set_alive(self, alive: bool) -> None:
        self._health.set("liveness", _Answer.SERVING if alive else _Answer.NOT_SERVING)

    def set_serving(self, serving: bool) -> None:
        self._health.set("", _Answer.SERVING if serving else _Answer.NOT_SERVING)
