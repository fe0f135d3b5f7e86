"""One client's call, which has one span however many streams it runs."""

import heapq
import time
from collections.abc import Mapping
from itertools import count

from opentelemetry import propagate, trace

from shardline_router.errors import RequestError
from shardline_router.model import ServedModel
from shardline_router.monitoring.spans import MOST_LINKS, tracer
from shardline_router.stream import Stream

_ties = count()


class Call:
    def __init__(self, headers: Mapping[str, str | bytes], chat: bool) -> None:
        self.arrived = time.time_ns()
        self.streams: list[Stream] = []
        self.error: RequestError | None = None
        self.span = tracer.start_span(
            "shardline.request",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            {
                "gen_ai.operation.name": "chat" if chat else "text_completion",
                "gen_ai.provider.name": "shardline",
            },
            start_time=self.arrived,
        )
        self._links: list[tuple[float, int, trace.SpanContext]] = []

    def link(self, other: trace.Span, delay: float) -> None:
        """If there are more than a span may have, the steps that took longest say the most."""
        keep = heapq.heappush if len(self._links) < MOST_LINKS else heapq.heappushpop
        keep(self._links, (delay, next(_ties), other.get_span_context()))

    def end(self, model: ServedModel, cancelled: bool) -> None:
        span = self.span
        if not span.is_recording():
            return
        if self.error:  # by its code alone, since its message may quote the request
            span.set_status(trace.StatusCode.ERROR, self.error.code.name)
            span.set_attribute("error.type", self.error.code.name)
        span.set_attribute("shardline.cancelled", cancelled)
        if self.streams:
            self._describe(model)
        for *_, context in sorted(self._links, key=lambda link: link[1]):
            span.add_link(context)
        span.end()

    def _describe(self, model: ServedModel) -> None:
        streams, sequences = self.streams, [stream.sequence for stream in self.streams]
        request = sequences[0].request
        last = max(streams, key=lambda stream: stream.times.ended)  # which the client waited for
        stages = last.times.stages()
        seconds = {name: (end - start) / 1e9 for name, (start, end) in stages.items()}
        self.span.set_attributes(
            {
                "gen_ai.request.model": model.name_of(request),
                "gen_ai.request.max_tokens": request.max_tokens,
                "gen_ai.request.temperature": request.sampling.temperature,
                "gen_ai.request.top_p": request.sampling.top_p,
                "gen_ai.request.choice.count": len(streams),
                "gen_ai.response.finish_reasons": [stream.outcome for stream in streams],
                "gen_ai.usage.input_tokens": sum(len(s.request.prompt) for s in sequences),
                "gen_ai.usage.cache_read.input_tokens": sum(s.cached_tokens for s in sequences),
                "gen_ai.usage.output_tokens": sum(stream.new_tokens for stream in streams),
                "gen_ai.latency.time_in_queue": seconds["queue"],
                "gen_ai.latency.time_in_model_prefill": seconds.get("prefill", 0),
                "gen_ai.latency.time_in_model_decode": seconds.get("decode", 0),
                "shardline.preemptions": sum(sequence.preemptions for sequence in sequences),
            }
        )
        if last.times.first_token:
            waited = (last.times.first_token - self.arrived) / 1e9
            self.span.set_attribute("gen_ai.latency.time_to_first_token", waited)
        parent = trace.set_span_in_context(self.span)
        for name, (start, end) in stages.items():
            tracer.start_span(f"shardline.{name}", parent, start_time=start).end(end)
