"""Every failure in the shape of the API that was called, whose clients make exceptions of it."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from shardline_router.api.anthropic.errors import error_body as anthropic_body
from shardline_router.errors import FieldError, RequestError

ANTHROPIC_PATH = "/v1/messages"

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: (400, None),
    StatusCode.UNAUTHENTICATED: (401, "invalid_api_key"),
    StatusCode.PERMISSION_DENIED: (403, "permission_denied"),
    StatusCode.NOT_FOUND: (404, "model_not_found"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_exceeded"),
    StatusCode.UNAVAILABLE: (503, "unavailable"),
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class ParamError(FieldError):
    """Its field is named as in the body, and not as in the gRPC API, so it is given as `param`."""


def describe(error: RequestError, path: str = "") -> tuple[int, dict[str, Any]]:
    status, code = _STATUSES.get(error.code, (500, None))
    param = error.field if isinstance(error, ParamError) else None
    return status, _body(path, status, str(error), param, error.reason or code)


def error_response(error: RequestError, path: str) -> JSONResponse:
    status, body = describe(error, path)
    return JSONResponse(body, status, _HEADERS.get(status))


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> JSONResponse:
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{request.method} {request.scope['path']:.200}: {error.detail}"
        return _response(request, error.status_code, message, error.headers)

    @app.exception_handler(Exception)
    async def crashed(request: Request, _: Exception) -> JSONResponse:
        return _response(request, 500, "the router failed to answer; its log says why")


def _response(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse(_body(request.scope["path"], status, message, None, None), status, headers)


def _body(
    path: str, status: int, message: str, param: str | None, code: str | None
) -> dict[str, Any]:
    if path.startswith(ANTHROPIC_PATH):
        return anthropic_body(status, message, code)
    if status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
