"""Spans for steps. They do nothing until the process has been given a tracer provider."""

import random
from collections.abc import Iterable

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

tracer = trace.get_tracer("shardline.router")
propagator = TraceContextTextMapPropagator()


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
