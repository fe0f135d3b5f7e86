"""Spans for requests and steps. They do nothing until the process has a tracer provider."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_router.errors import RequestError

tracer = trace.get_tracer("shardline.router")
propagator = TraceContextTextMapPropagator()


@contextmanager
def request_span(headers: Mapping[str, str | bytes]) -> Iterator[None]:
    """A failure is recorded by its code alone, since its message may quote the request."""
    with tracer.start_as_current_span(
        "shardline.request",
        propagator.extract(headers),
        trace.SpanKind.SERVER,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except RequestError as error:
            span.set_status(trace.StatusCode.ERROR, error.code.name)
            raise


class StepSpans:
    def __init__(self, ratio: float) -> None:
        self._ratio = ratio
        self._open: dict[tuple[str, int], trace.Span] = {}

    def start(self, group: str, number: int, requests: Iterable[trace.Span]) -> str:
        """Returns the `traceparent` for the shards' spans, or "" if this step is not sampled."""
        if random.random() >= self._ratio:
            return ""
        # A step serves many requests, so it is the child of none and is linked to each.
        span = self._open[group, number] = tracer.start_span(
            "shardline.step",
            context.Context(),
            attributes={"shardline.group": group, "shardline.step": number},
            links=[trace.Link(request.get_span_context()) for request in requests],
        )
        carrier: dict[str, str] = {}
        propagator.inject(carrier, trace.set_span_in_context(span))
        return carrier.get("traceparent", "")

    def end(self, group: str, number: int) -> None:
        if span := self._open.pop((group, number), None):
            span.end()

    def abandon(self, group: str) -> None:
        for key in [key for key in self._open if key[0] == group]:
            self._open[key].set_status(trace.StatusCode.ERROR, "its epoch ended")
            self.end(*key)
