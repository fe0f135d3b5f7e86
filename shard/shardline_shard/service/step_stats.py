"""Accounts for a shard's time after the fact: in spans, in totals, and to a router's timeline."""

import time
from collections.abc import Callable
from itertools import accumulate, pairwise

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_protos import phase_name
from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2 import Interval
from shardline_shard.layers.stage import Stage
from shardline_shard.progress import Progress
from shardline_shard.runner.stopwatch import Stopwatch
from shardline_shard.settings import ShardSettings

tracer = trace.get_tracer("shardline.shard")

Send = Callable[[wire.ToRouter], None]


class StepStats:
    def __init__(self, settings: ShardSettings) -> None:
        self.work = wire.Work()  # replaced whole, since another thread reads it
        self._names = {"shardline.group": settings.group, "shardline.rank": settings.rank}
        self._last_end = 0
        self._waited = 0  # how much of the collective's waiting is accounted for

    def name_stage(self, stage: Stage) -> None:
        self._names["shardline.stage"] = stage.number

    def step(self, step: wire.Step, stopwatch: Stopwatch, waited: int, send: Send) -> None:
        """`waited` is the collective's total, which on a GPU lags by some steps."""
        durations, work = stopwatch.read(), self.work
        total = sum(durations)
        wait = max(0, waited - self._waited)
        self._waited += wait
        self.work = wire.Work(
            steps=work.steps + 1,
            seconds=work.seconds + total / 1e9,
            waiting_seconds=work.waiting_seconds + wait / 1e9,
        )
        # A GPU starts a step when it has been launched and the one before is done.
        start = min(max(stopwatch.launched, self._last_end), time.time_ns() - total)
        self._last_end = start + total
        if not (step.traceparent or step.recorded):
            return
        in_order = {"draft": 0} | durations._asdict()
        bounds = pairwise(accumulate(in_order.values(), initial=start))
        parts = [
            Interval(name=name, start=begin, end=end, details={"step": str(step.number)})
            for name, (begin, end) in zip(in_order, bounds, strict=True)
            if name != "draft" or durations.draft
        ]
        if step.traceparent:
            self._trace("step", parts, step.traceparent)
        if step.recorded:
            send(wire.ToRouter(timeline=wire.Timeline(intervals=parts)))

    def start(self, progress: Progress, traceparent: str, waited: int, send: Send) -> None:
        """The phases that it has been through since it was born, or last served."""
        self._waited = waited  # while the group formed, and so in no step
        if parts := _phases(progress):
            self._trace("start", parts, traceparent)
            send(wire.ToRouter(timeline=wire.Timeline(intervals=parts)))

    def failure(self, progress: Progress, error: Exception) -> None:
        if parts := _phases(progress):
            self._trace("start", parts, "", failure=type(error).__name__)

    def _trace(self, name: str, parts: list[Interval], traceparent: str, failure: str = "") -> None:
        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
        span = tracer.start_span(f"shardline.shard.{name}", parent, start_time=parts[0].start)
        inside = trace.set_span_in_context(span)
        for part in parts:
            key = part.name.replace(" ", "_")
            child = tracer.start_span(f"shardline.shard.{key}", inside, start_time=part.start)
            child.set_attributes(self._names)  # type: ignore[arg-type]
            child.end(part.end)
            span.set_attribute(f"shardline.{key}_seconds", (part.end - part.start) / 1e9)
        span.set_attributes(self._names)  # type: ignore[arg-type]
        if failure:
            span.set_status(trace.StatusCode.ERROR, failure)
        span.end(parts[-1].end)


def _phases(progress: Progress) -> list[Interval]:
    entries = [*progress.history, (progress.phase, time.time_ns())]
    progress.history.clear()
    return [
        Interval(name=phase_name(phase), start=start, end=end)
        for (phase, start), (_, end) in pairwise(entries)
        if phase != wire.PHASE_SERVING
    ]
