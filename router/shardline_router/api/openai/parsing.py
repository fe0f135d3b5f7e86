"""From a request's bytes to a typed body, or to a refusal that names the field."""

import asyncio
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from shardline_router.api.openai.errors import ParamError
from shardline_router.errors import RequestError
from shardline_router.limits import MAX_MESSAGE_BYTES

MAX_OBJECTS = 50_000  # messages, their parts, calls and tools, which cost far more than their bytes
_LONG = 64 << 10  # bytes: past this, checking a body could be felt by other streams

Neutral = Mapping[str, tuple[object, ...]]
"""Fields that are not supported, each with the values that ask for nothing."""


class Shape(BaseModel):
    """A JSON object in which null means unset, and no field is silently ignored."""

    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)

    neutral: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_what_is_asked_for(cls, given: Any, info: ValidationInfo) -> Any:
        if info.context and next(info.context) > MAX_OBJECTS:
            raise RequestError(f"the body has more than the limit of {MAX_OBJECTS:,} objects")
        if not isinstance(given, dict):
            raise PydanticCustomError("object_type", "Input should be an object")
        fields, asked = cls.model_fields, {}
        for name, value in given.items():
            if value is None or value in cls.neutral.get(name, ()):
                continue
            if name not in fields and not any(f.alias == name for f in fields.values()):
                raise PydanticCustomError("unsupported", "not supported", {"name": name[:100]})
            asked[name] = value
        return asked


S = TypeVar("S", bound=Shape)


async def read_body(request: Request, shape: type[S]) -> S:
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            _check_size(len(data))  # A chunked body announces no length.
    except ClientDisconnect:
        raise RequestError("the body was cut short") from None
    if len(data) > _LONG:
        return await asyncio.to_thread(_parse, data, shape)
    return _parse(data, shape)


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_MESSAGE_BYTES:,} bytes")


def _parse(data: bytearray, shape: type[S]) -> S:
    try:
        # Unlike the standard parser, this one refuses lone surrogates and bottomless nesting.
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return shape.model_validate(given, context=itertools.count(1))
    except ValidationError as error:
        mistakes = [(_path(each, given), each) for each in error.errors()]
    # Each member of a union objects. The one that got furthest is the one that the client meant.
    path, mistake = max(mistakes, key=lambda pair: len(pair[0]))
    complaints = {"missing": "is required", "unsupported": "is not supported"}
    complaint = complaints.get(mistake["type"], f"is not valid: {mistake['msg']}")
    raise ParamError("".join(path).removeprefix("."), complaint)


def _path(mistake: ErrorDetails, value: Any) -> list[str]:
    """Follows a mistake's location through the body, which drops the labels of union members."""
    path = []
    for step in mistake["loc"]:
        if isinstance(step, int) and isinstance(value, list):
            path.append(f"[{step}]")
            value = value[step]
        elif isinstance(value, dict) and value.get(step) is not None:
            path.append(f".{step}")
            value = value[step]
    if mistake["type"] == "missing":
        path.append(f".{mistake['loc'][-1]}")
    elif mistake["type"] == "unsupported":
        path.append(f".{mistake['ctx']['name']}")
    return path
