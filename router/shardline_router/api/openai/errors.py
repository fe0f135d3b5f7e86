"""Every failure in OpenAI's shape, which its clients turn into their own exceptions."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from shardline_router.errors import FieldError, RequestError

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: (400, None),
    StatusCode.UNAUTHENTICATED: (401, "invalid_api_key"),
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


def describe(error: RequestError) -> tuple[int, dict[str, Any]]:
    status, code = _STATUSES.get(error.code, (500, None))
    param = error.field if isinstance(error, ParamError) else None
    return status, _body(status, str(error), param, error.reason or code)


def error_response(error: RequestError) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, _HEADERS.get(status))


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def misdirected(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{request.method} {request.scope['path']:.200}: {error.detail}"
        return _response(error.status_code, message, error.headers)

    @app.exception_handler(Exception)
    async def crashed(_: Request, __: Exception) -> JSONResponse:
        return _response(500, "the router failed to answer; its log says why")


def _response(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse(_body(status, message, None, None), status, headers)


def _body(status: int, message: str, param: str | None, code: str | None) -> dict[str, Any]:
    if status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
