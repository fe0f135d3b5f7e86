"""Where a process's logs and spans go. The router and the shard only write to the APIs."""

import json
import logging
import os
import re
import socket
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import entry_points
from urllib.parse import urlsplit

from shardline.proxies import exemptions
from shardline.settings import TelemetrySettings

log = logging.getLogger(__name__)

_NEEDS_NO_QUOTES = re.compile(r"[\w.,:/@\[\]+-]+", re.ASCII)


class _Lines(logging.Formatter):
    """Each record is one write, so the processes that share a stream do not garble it."""

    def __init__(self, as_json: bool, role: str, tags: dict[str, str | int]) -> None:
        super().__init__()
        self._as_json, self._role, self._tags = as_json, role, tags

    def format(self, record: logging.LogRecord) -> str:
        time, message = datetime.fromtimestamp(record.created, UTC), super().format(record)
        fields: dict[str, object] = getattr(record, "fields", {})
        if self._as_json:
            stamp = {
                "time": time.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
            }
            source = {"role": self._role, "pid": record.process, **self._tags}
            return json.dumps(stamp | source | {"message": message} | fields)
        message += "".join(f" {name}={_quoted(str(value))}" for name, value in fields.items())
        source_name = " ".join([self._role, "/".join(map(str, self._tags.values()))]).strip()
        return f"{time.astimezone():%H:%M:%S} {record.levelname:<7} [{source_name}] {message}"


def _quoted(value: str) -> str:
    """A client's text can then neither end the line nor pass for another field."""
    return value if _NEEDS_NO_QUOTES.fullmatch(value) else json.dumps(value)


def start_logging(settings: TelemetrySettings, role: str, **tags: str | int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(settings.log_format == "json", role, tags))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)  # for libraries
    logging.captureWarnings(True)
    for package in ("shardline", "shardline_router", "shardline_shard"):
        logging.getLogger(package).setLevel(settings.log_level.upper())


def start_tracing(settings: TelemetrySettings, role: str) -> Callable[[float], None]:
    """Returns a function that flushes spans, and gives up on the collector after some seconds."""
    if role == "router":
        _drop_unknown_propagators()
    endpoint = settings.otlp_traces_endpoint
    wanted = _otlp_variable("ENDPOINT") and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
    if endpoint or wanted:
        try:
            return _export_spans(endpoint, role)
        except Exception as error:  # The SDK's have no common base, and none should stop a server.
            log.error("tracing is off; check --otlp-traces-endpoint and OTEL_*: %s", error)
    return lambda _: None


def _drop_unknown_propagators() -> None:
    """OpenTelemetry raises for one as it is imported, which FastAPI does even with tracing off."""
    given = os.environ.pop("OTEL_PROPAGATORS", "")
    if not (names := [name.strip().lower() for name in given.split(",") if name.strip()]):
        return
    known = {"none", *entry_points(group="opentelemetry_propagator").names}
    if unknown := [name for name in names if name not in known]:
        log.error(
            "OTEL_PROPAGATORS has %s, which is ignored; those installed are %s",
            ", ".join(map(repr, unknown)),
            ", ".join(sorted(known)),
        )
    if usable := [name for name in names if name in known]:
        os.environ["OTEL_PROPAGATORS"] = ",".join(usable)


def _export_spans(endpoint: str | None, role: str) -> Callable[[float], None]:
    # Most processes never trace, and need not pay for these imports.
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    protocol = _otlp_variable("PROTOCOL") or "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise ValueError(f"the protocol is {protocol!r}; it must be grpc or http/protobuf")
    is_grpc = protocol == "grpc"
    if endpoint and not is_grpc and not urlsplit(endpoint).path.strip("/"):
        endpoint = f"{endpoint.rstrip('/')}/v1/traces"
    os.environ.update(exemptions([endpoint or _otlp_variable("ENDPOINT")]))
    exporter = (over_grpc if is_grpc else over_http).OTLPSpanExporter(endpoint)
    ours = {"service.name": f"shardline-{role}", "host.name": socket.gethostname()}
    resource = Resource.create({**ours, "process.pid": os.getpid()})
    provider = TracerProvider(
        resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)

    def flush(seconds: float) -> None:
        thread = threading.Thread(target=provider.shutdown, daemon=True)
        thread.start()
        thread.join(seconds)

    return flush


def _otlp_variable(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general
