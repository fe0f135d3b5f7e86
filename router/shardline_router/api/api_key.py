"""Refuses calls that lack the API key, on both listeners, before their bodies are read.

All but health and metrics is closed, so a method or route that is added later is guarded unasked.
"""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health
from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from shardline_router.api.http.errors import error_response
from shardline_router.errors import RequestError

_OPEN_PATHS = ("/health", "/live", "/metrics")
_REFUSAL = "the API key is missing or wrong; send `authorization: Bearer KEY` (--api-key)"


class ApiKey:
    def __init__(self, key: SecretStr) -> None:
        self._digest = _digest(key.get_secret_value())

    def admits(self, authorization: str) -> bool:
        scheme, _, offered = authorization.partition(" ")
        return self.matches(offered) and scheme.lower() == "bearer"

    def matches(self, offered: str) -> bool:
        return hmac.compare_digest(_digest(offered.strip()), self._digest)


class GrpcGuard(grpc.aio.ServerInterceptor):
    def __init__(self, key: ApiKey) -> None:
        self._key = key

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        authorization = str(dict(call.invocation_metadata).get("authorization", ""))
        if call.method.startswith(f"/{health.SERVICE_NAME}/") or self._key.admits(authorization):
            return await continuation(call)
        # On the wire every call is a stream both ways, so this one handler fits any method.
        return grpc.stream_stream_rpc_method_handler(_refuse)


class HttpGuard:
    def __init__(self, app: ASGIApp, key: ApiKey) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or self._admits(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        refusal = RequestError(_REFUSAL, grpc.StatusCode.UNAUTHENTICATED)
        await error_response(refusal, scope["path"])(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        """Anthropic's clients send `x-api-key`, to list models too."""
        if "x-api-key" in headers and self._key.matches(headers["x-api-key"]):
            return True
        return self._key.admits(headers.get("authorization", ""))


async def _refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)


def _digest(key: str) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
