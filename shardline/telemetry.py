"""Where a process's logs and spans go. The router and the shard only write to the APIs."""

import json
import logging
import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime

from shardline.settings import TelemetrySettings

_FLUSH_SECONDS = 1


class _Lines(logging.Formatter):
    """Each record is one write, so the processes that share a stream do not garble it."""

    def __init__(self, as_json: bool, role: str, tags: dict[str, str | int]) -> None:
        super().__init__()
        self._as_json, self._role, self._tags = as_json, role, tags

    def format(self, record: logging.LogRecord) -> str:
        time, message = datetime.fromtimestamp(record.created, UTC), super().format(record)
        if self._as_json:
            stamp = {
                "time": time.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
            }
            source = {"role": self._role, "pid": record.process, **self._tags}
            return json.dumps(stamp | source | {"message": message})
        source_name = " ".join([self._role, "/".join(map(str, self._tags.values()))]).strip()
        return f"{time.astimezone():%H:%M:%S} {record.levelname:<7} [{source_name}] {message}"


def start_logging(settings: TelemetrySettings, role: str, **tags: str | int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(settings.log_format == "json", role, tags))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)  # for libraries
    logging.captureWarnings(True)
    for package in ("shardline", "shardline_router", "shardline_shard"):
        logging.getLogger(package).setLevel(settings.log_level.upper())


def start_tracing(settings: TelemetrySettings, role: str) -> Callable[[], None]:
    """Returns a function that flushes spans, and does not wait long for a dead collector."""
    if not settings.otlp_traces_endpoint:
        return lambda: None
    # Most processes never trace, and need not pay for these imports.
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    exporter = over_grpc.OTLPSpanExporter if protocol == "grpc" else over_http.OTLPSpanExporter
    name = os.environ.get("OTEL_SERVICE_NAME", f"shardline-{role}")
    resource = Resource.create({"service.name": name, "process.pid": os.getpid()})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter(settings.otlp_traces_endpoint)))
    trace.set_tracer_provider(provider)

    def flush() -> None:
        thread = threading.Thread(target=provider.shutdown, daemon=True)
        thread.start()
        thread.join(_FLUSH_SECONDS)

    return flush
