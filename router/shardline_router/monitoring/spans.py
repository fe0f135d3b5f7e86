"""The router's tracer. Its spans cost nothing until the process has a tracer provider."""

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanLimits
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

tracer = trace.get_tracer("shardline.router")
_to_shards = TraceContextTextMapPropagator()  # whatever OTEL_PROPAGATORS says of callers

try:
    MOST_LINKS = SpanLimits().max_links or 0  # past which the SDK would drop the oldest
except ValueError:  # A limit is not a number, so the SDK makes no provider and there are no spans.
    MOST_LINKS = 0


def traceparent_of(span: trace.Span) -> str:
    """For its children in other processes. Empty if there are to be none."""
    carrier: dict[str, str] = {}
    if span.is_recording():
        _to_shards.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")
