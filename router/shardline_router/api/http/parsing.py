"""From a request's bytes to a typed body, or to a refusal that names the field."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema, from_json
from starlette.requests import Request

from shardline_router.api.http.body import BodyReader, weigh
from shardline_router.api.http.errors import ParamError
from shardline_router.errors import FieldError, RequestError
from shardline_router.memory import aside_if_large, current_claim
from shardline_router.model import ServedModel

MAX_OBJECTS = 50_000  # messages, their parts, calls and tools, which cost far more than their bytes
_TOO_MANY = f"the body has more than the limit of {MAX_OBJECTS:,} objects"

Neutral = Mapping[str, tuple[object, ...]]
"""Fields that are not supported, each with the values that ask for nothing."""


class Shape(BaseModel):
    """A JSON object in which null means unset, and no field is silently ignored."""

    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)

    neutral: ClassVar[Neutral] = {}

    @classmethod
    def check_sizes(cls, given: dict[str, Any], model: ServedModel) -> None:
        """Refuses a body that is too big for the model, before the time goes on its types."""

    @model_validator(mode="before")
    @classmethod
    def _keep_what_is_asked_for(cls, given: Any, info: ValidationInfo) -> Any:
        if info.context and next(info.context) > MAX_OBJECTS:
            raise RequestError(_TOO_MANY)
        if not isinstance(given, dict):
            raise PydanticCustomError("object_type", "Input should be an object")
        fields, asked = cls.model_fields, {}
        for name, value in given.items():
            if value is None or value in cls.neutral.get(name, ()):
                continue
            if name not in fields and not any(f.alias == name for f in fields.values()):
                raise PydanticCustomError("unsupported", "not supported", {"name": name[:100]})
            if isinstance(value, list) and len(value) > MAX_OBJECTS and isinstance(value[0], dict):
                raise RequestError(_TOO_MANY)  # before the time goes on the first of them
            asked[name] = value
        return asked


@dataclass(frozen=True)
class ByType:
    """Marks a union of shapes whose `type` says which is meant. Any other is refused by name."""

    default: str | None = None

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        shapes: tuple[type[Shape], ...] = get_args(union) or (union,)
        # A member's label shows in a mistake's location, so it must not read as a field.
        labels = {
            kind: shape.__name__
            for shape in shapes
            for kind in get_args(shape.model_fields["type"].annotation)
        }

        def label(given: Any) -> str:
            if isinstance(given, Shape):  # which is being dumped
                return type(given).__name__
            return labels[given.get("type") or self.default]

        def check(given: Any) -> Any:
            if not isinstance(given, dict):
                raise PydanticCustomError("object_type", "Input should be an object")
            if (kind := given.get("type") or self.default) in tuple(labels):
                return given
            found = f"is {kind!r:.100}, which is not supported" if kind else "is required"
            complaint = f"{found}; use {', '.join(labels)}"
            raise PydanticCustomError("kind", "{complaint}", {"complaint": complaint})

        members = {shape.__name__: handler.generate_schema(shape) for shape in shapes}
        return core_schema.no_info_before_validator_function(
            check, core_schema.tagged_union_schema(members, label)
        )


S = TypeVar("S", bound=Shape)


async def read_body(request: Request, shape: type[S]) -> S:
    reader: BodyReader = request.app.state.bodies
    claim = current_claim()
    data = await reader.read(request.scope, request.receive, claim)
    claim.grow(await aside_if_large(weigh, data))
    return await aside_if_large(_parse, data, shape, request.app.state.model)


def _parse(data: bytearray, shape: type[S], model: ServedModel) -> S:
    try:
        # Unlike the standard parser, this one refuses lone surrogates and bottomless nesting.
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise RequestError("the body must be a JSON object")
    try:
        shape.check_sizes(given, model)
    except FieldError as error:
        raise ParamError(error.field, error.complaint, error.code, error.reason) from None
    try:
        return shape.model_validate(given, context=itertools.count(1))
    except ValidationError as error:
        mistakes = [(_path(each, given), each) for each in error.errors()]
    # Each member of a union objects. The one that got furthest is the one that the client meant.
    path, mistake = max(mistakes, key=lambda pair: len(pair[0]))
    complaints = {
        "missing": "is required",
        "unsupported": "is not supported",
        "kind": mistake["msg"],
    }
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
    elif mistake["type"] == "kind":
        path.append(".type")
    return path
