"""The settings of every process, of a client, and of `serve`: a router's and a shard's."""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from pydantic.fields import FieldInfo

from shardline_router.settings import BearerToken, RouterSettings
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
        "says otherwise. Default: OTEL_EXPORTER_OTLP_ENDPOINT, if that is set.",
    )


class ServeSettings(TelemetrySettings, ComputeSettings, RouterSettings, frozen=True):
    replicas: int = Field(1, ge=1, description="How many groups to start.")
    shard_endpoint: str = Field(
        "", description="Where shards connect, if others are to join. Default: a private socket."
    )


class NodeSettings(BaseModel, extra="forbid", frozen=True):
    local_ranks: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Run this many ranks, each in a process of its own, and keep them running. "
        "--health-port then answers for them all.",
    )
    node: int = Field(
        0,
        ge=0,
        description="With --local-ranks N: this host's place K in its group, from 0. It runs "
        "ranks K*N to K*N+N-1.",
    )
    nodes: int = Field(
        1,
        ge=1,
        description="With --local-ranks N: how many hosts the group spans. --tp defaults to N "
        "times this.",
    )


class ClientSettings(BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True):
    api_key: BearerToken | None = Field(None, description="The server's --api-key.")
    tls: bool = Field(False, description="Speak TLS. Each of the other TLS options implies it.")
    tls_ca: Path | None = Field(
        None, description="The PEM authorities to trust. Default: the public ones."
    )
    tls_client_cert: Path | None = Field(
        None, description="A PEM certificate chain to show a server that has --tls-client-ca."
    )
    tls_client_key: Path | None = Field(
        None, description="The PEM private key of --tls-client-cert."
    )
    tls_server_name: str | None = Field(
        None, description="The name in the server's certificate. Default: the address's host."
    )

    @property
    def uses_tls(self) -> bool:
        return any(value for name, value in self if name.startswith("tls"))


def part(kind: type[S], whole: BaseModel, **more: object) -> S:
    """The fields of `whole` that belong to `kind`."""
    return kind(**whole.model_dump(include=set(kind.model_fields)) | more)


def flags_of(name: str, field: FieldInfo) -> list[str]:
    extra: Any = field.json_schema_extra or {}
    return [f"--{name.replace('_', '-')}", *extra.get("flags", ())]


def describe(error: ValidationError) -> tuple[str, str]:
    """The first bad field, and what is wrong with it."""
    first = error.errors()[0]
    field = str(first["loc"][0])
    fault = first["msg"].removeprefix("Value error, ")
    if field.endswith(("_key", "_secret")):
        return field, f"is not valid: {fault}"
    return field, f"is {first['input']!r}: {fault[:1].lower()}{fault[1:]}"
