"""The gRPC listener: the inference service, vLLM's, health and reflection."""

import logging
from importlib.util import find_spec
from typing import cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardline_protos import inference_pb2 as api
from shardline_protos import inference_pb2_grpc as api_grpc
from shardline_router.api import grpc_intake
from shardline_router.api.access import GrpcAccess
from shardline_router.api.api_key import ApiKey, GrpcGuard
from shardline_router.api.service import InferenceService
from shardline_router.api.sockets import join_address, listen
from shardline_router.api.tls import ServerTls
from shardline_router.engine import Engine
from shardline_router.errors import StartError
from shardline_router.limits import MAX_MESSAGE_BYTES
from shardline_router.updates.updater import Updater

SERVICE = api.DESCRIPTOR.services_by_name["InferenceService"].full_name

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second router on this port would quietly take half its calls
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Clients and proxies ping, on idle connections too; by default that gets them disconnected.
    ("grpc.http2.max_ping_strikes", 0),
    *grpc_intake.OPTIONS,
]


class GrpcServer:
    def __init__(
        self, host: str, port: int, key: ApiKey | None, tls: ServerTls | None, connections: int
    ) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_departure)
        self._access, guards = GrpcAccess(), [GrpcGuard(key)] if key else []
        self._intake = grpc_intake.GrpcIntake()
        self._server = grpc.aio.server(
            interceptors=[self._access, *guards, self._intake],
            options=[*_OPTIONS, ("grpc.max_allowed_incoming_connections", connections)],
        )
        self._health = health.aio.HealthServicer()
        address = join_address(host, port)
        try:
            if tls:
                self.port = self._server.add_secure_port(address, tls.for_grpc)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            listen(host, port, "--port").close()  # gRPC does not say why, so ask the system.
            flags = "--port, --tls-cert, --tls-key" if tls else "--port"
            raise StartError(f"cannot listen on {address} ({flags})") from None

    async def start(self, engine: Engine, updater: Updater) -> None:
        self._access.monitor, self._intake.budget = engine.monitor, engine.memory
        service = cast(api_grpc.InferenceServiceServicer, InferenceService(engine, updater))
        api_grpc.add_InferenceServiceServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if find_spec("smg_grpc_proto"):
            from shardline_router.api.vllm.service import add_vllm_service

            names.append(add_vllm_service(engine, self._server))
        reflection.enable_server_reflection(names, self._server)
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_serving(False)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        answer = health_pb2.HealthCheckResponse
        for name in ("", SERVICE):
            await self._health.set(name, answer.SERVING if serving else answer.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)


def _is_not_a_departure(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for a send that fails before it has heard that the client left.

    That can befall any call, even one that no method of ours sees. A send that it refuses to start
    has the same type but other words, and is a fault of ours.
    """
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, grpc.aio.InternalError) and '"execute_batch"' in str(error))
