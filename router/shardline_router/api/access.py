"""Gives each request an id and a line in the access log, on both listeners.

They stand outside the API key's guards and all routes, so refusals and new routes are covered.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardline_router.api.service import Context
from shardline_router.api.sockets import join_address
from shardline_router.monitoring.access_log import ID_HEADER, Entry, request_id
from shardline_router.monitoring.monitor import Monitor

PROBED_PATHS = "/health", "/live", "/metrics"
_POLLED_METHODS = "/GetStatus", "/HealthCheck", "/GetLoads", "/GetServerInfo"
_ANTHROPIC_ID_HEADER = "request-id"
_CLIENT_LEFT = 499  # as nginx has it
_HANDLERS: dict[str, Any] = {
    "unary_unary": grpc.unary_unary_rpc_method_handler,
    "unary_stream": grpc.unary_stream_rpc_method_handler,
    "stream_unary": grpc.stream_unary_rpc_method_handler,
    "stream_stream": grpc.stream_stream_rpc_method_handler,
}


class HttpAccess:
    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app, self._monitor = app, monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        label, status = request_id(Headers(scope=scope).get(ID_HEADER, "")), _CLIENT_LEFT
        client = join_address(*scope["client"]) if scope.get("client") else ""
        entry = Entry(label, scope["method"], scope["path"], client)

        async def send_labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [
                    (name.encode(), label.encode()) for name in (ID_HEADER, _ANTHROPIC_ID_HEADER)
                ]
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        try:
            await self._app(scope, receive, send_labelled)
        finally:
            if scope["path"] not in PROBED_PATHS:
                self._monitor.answered(entry, status)


class GrpcAccess(grpc.aio.ServerInterceptor):
    monitor: Monitor  # which is made after the listener

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(call)
        kind = next((kind for kind in _HANDLERS if getattr(handler, kind, None)), "")
        is_reflection = kind and not inspect.iscoroutinefunction(getattr(handler, kind))
        if is_reflection or call.method.startswith(f"/{health.SERVICE_NAME}/"):
            return handler
        label = request_id(str(dict(call.invocation_metadata).get(ID_HEADER, "")))
        entry = Entry(label, "gRPC", call.method)
        # gRPC does not tell us why, if it drops a call whose message is too large or malformed.
        status = "UNKNOWN" if handler else "UNIMPLEMENTED"

        async def answer(given: object, context: Context) -> object:
            nonlocal status
            entry.client = unquote(context.peer().partition(":")[2])
            # In headers, it would keep a proxy from retrying a refusal.
            context.set_trailing_metadata([(ID_HEADER, label)])
            try:
                response = await getattr(handler, kind)(given, context)
            except grpc.aio.AbortError:
                status = context.code().name
                raise
            except (asyncio.CancelledError, grpc.aio.InternalError):  # as does a write, too late
                status = "CANCELLED"
                raise
            status = "OK"
            return response

        def write(_: object) -> None:
            if status == "UNAUTHENTICATED" or not call.method.endswith(_POLLED_METHODS):
                self.monitor.answered(entry, status)

        if task := asyncio.current_task():  # It lasts as long as the call, however that ends.
            task.add_done_callback(write)
        if not handler:
            return None
        return _HANDLERS[kind](answer, handler.request_deserializer, handler.response_serializer)
