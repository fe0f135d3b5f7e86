import asyncio

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from shardline_router import tracing
from shardline_router.api.openai import generation

TRACE, PARENT = 0xABC, 0xDEF


def test_a_request_runs_in_a_span_under_its_callers(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "tracer", provider.get_tracer("test"))
    monkeypatch.setattr(generation.Generation, "_answer", lambda *_: asyncio.sleep(0))
    scope = {"headers": [(b"traceparent", b"00-%032x-%016x-01" % (TRACE, PARENT))]}
    answer = generation.Generation(engine=None, form=None)
    asyncio.run(answer(scope, asyncio.Future, None))
    (span,) = exporter.get_finished_spans()
    assert (span.name, span.context.trace_id) == ("shardline.request", TRACE)
    assert span.parent.span_id == PARENT
