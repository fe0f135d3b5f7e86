"""The settings of every process, and those of `serve`, which has a router's and a shard's."""

from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from shardline_router.settings import RouterSettings
from shardline_shard.settings import ComputeSettings

S = TypeVar("S", bound=BaseModel)


class TelemetrySettings(BaseModel, extra="forbid", frozen=True):
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least important messages to log."
    )
    log_format: Literal["text", "json"] = Field("text", description="How each log line is written.")
    otlp_traces_endpoint: str | None = Field(
        None,
        description="Where to send spans: OTLP over gRPC, unless OTEL_EXPORTER_OTLP_PROTOCOL "
        "says otherwise.",
    )


class ServeSettings(TelemetrySettings, ComputeSettings, RouterSettings, frozen=True):
    replicas: int = Field(1, ge=1, description="How many groups to start.")
    shard_endpoint: str = Field(
        "", description="Where shards connect, if others are to join. Default: a private socket."
    )


def part(kind: type[S], whole: BaseModel, **more: object) -> S:
    """The fields of `whole` that belong to `kind`."""
    return kind(**whole.model_dump(include=set(kind.model_fields)) | more)


def describe(error: ValidationError) -> tuple[str, str]:
    """The first bad field, and what is wrong with it."""
    first = error.errors()[0]
    return str(first["loc"][0]), f"is {first['input']!r}: {first['msg'].lower()}"
