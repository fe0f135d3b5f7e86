"""Follows each call and stream, for the metrics, the spans, the timeline and the access log."""

import time
from asyncio import CancelledError
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shardline_router.errors import RequestError
from shardline_router.model import ServedModel
from shardline_router.monitoring import access_log
from shardline_router.monitoring.calls import Call
from shardline_router.monitoring.metrics import Metrics
from shardline_router.monitoring.recoveries import Recoveries
from shardline_router.monitoring.steps import Steps
from shardline_router.monitoring.timeline import Timeline
from shardline_router.settings import RouterSettings
from shardline_router.stream import Stream


class Monitor:
    def __init__(self, model: ServedModel, metrics: Metrics, settings: RouterSettings) -> None:
        self.metrics, self.timeline = metrics, Timeline()
        self._logs_access = settings.access_log
        self.steps = Steps(settings.trace_steps, metrics, self.timeline)
        self.recoveries = Recoveries(metrics, self.timeline)
        self.cancelled = 0
        self._model = model

    @contextmanager
    def call(self, headers: Mapping[str, str | bytes], chat: bool) -> Iterator[Call]:
        call, left = Call(headers, chat), False
        self.metrics.vllm.calls.add(call)
        if entry := access_log.current.get():
            entry.call = call
        try:
            yield call
        except RequestError as error:
            call.error = error
            raise
        except CancelledError:
            left = not call.streams
            raise
        finally:
            if call.error and not call.streams:
                self.metrics.refusals.labels(call.error.code.name).inc()
            self.metrics.vllm.call_ended(call)
            self.steps.leave(call)
            call.end(self._model, left or any(s.outcome == "cancelled" for s in call.streams))

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        """For what is refused before it has become a call."""
        try:
            yield
        except RequestError as error:
            self.metrics.refusals.labels(error.code.name).inc()
            raise

    def answered(self, entry: access_log.Entry, status: int | str) -> None:
        if self._logs_access:
            entry.write(status, self._model)
        entry.call = None  # An idle connection keeps the context of its last request.

    def first_token(self, stream: Stream, call: Call) -> None:
        stream.times.first_token = time.time_ns()
        waited = (stream.times.first_token - call.arrived) / 1e9
        self.metrics.first_token.observe(waited)
        self.metrics.vllm.first_token(stream.sequence, waited)
        self.metrics.prompt_tokens.inc(len(stream.sequence.request.prompt))
        self.metrics.cached_tokens.inc(stream.sequence.cached_tokens)

    def scheduled(self, stream: Stream) -> None:
        if not stream.times.scheduled:  # It may be coming back from a preemption or a crash.
            stream.times.scheduled = time.time_ns()
            self.metrics.queue.observe((stream.times.scheduled - stream.times.queued) / 1e9)

    def ended(self, stream: Stream, call: Call) -> None:
        metrics, times, outcome = self.metrics, stream.times, stream.outcome
        times.ended = time.time_ns()
        metrics.requests.labels(outcome).inc()
        metrics.vllm.stream_ended(stream, call)
        if outcome == "cancelled":
            self.cancelled += 1
            metrics.cancellations.inc()
        elif outcome != "failed":
            metrics.request.observe((times.ended - call.arrived) / 1e9)
            if (later := stream.new_tokens - 1) > 0:
                metrics.per_token.observe((times.ended - times.first_token) / 1e9 / later)
        details = {"outcome": outcome, "tokens": stream.new_tokens}
        self.timeline.add("requests", "request", times.queued, times.ended, **details)
