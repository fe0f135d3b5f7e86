"""The spans of steps. A step serves many requests, so it is no one's child and links to each."""

import math
import random
import time
from collections.abc import Iterable
from typing import NamedTuple

from opentelemetry import context, trace

from shardline_protos import wire_pb2 as wire
from shardline_router.monitoring.calls import Call
from shardline_router.monitoring.metrics import Metrics
from shardline_router.monitoring.spans import MOST_LINKS, traceparent_of, tracer
from shardline_router.monitoring.timeline import Timeline
from shardline_router.scheduling.step import Step


class _Open(NamedTuple):
    span: trace.Span
    start: int
    details: dict[str, int]
    calls: list[Call]


class Steps:
    def __init__(self, ratio: float, metrics: Metrics, timeline: Timeline) -> None:
        self._ratio, self._metrics, self._timeline = ratio, metrics, timeline
        self._open: dict[tuple[str, int], _Open] = {}

    def start(self, group: str, step: wire.Step, calls: Iterable[Call]) -> None:
        """Marks the step, if its ranks are to account for it too."""
        step.recorded, sampled = self._timeline.recording, random.random() < self._ratio
        if not (sampled or step.recorded):
            return
        span = tracer.start_span("shardline.step", context.Context()) if sampled else None
        details = {"step": step.number, "sequences": len(step.rows), "tokens": sum(step.counts)}
        opened = _Open(span or trace.INVALID_SPAN, time.time_ns(), details, [])
        self._open[group, step.number] = opened
        if span and span.is_recording():
            step.traceparent = traceparent_of(span)
            span.set_attributes({f"shardline.{key}": value for key, value in details.items()})
            span.set_attribute("shardline.group", group)
            opened.calls.extend(call for call in dict.fromkeys(calls) if call.span.is_recording())
            for call in opened.calls[:MOST_LINKS]:
                span.add_link(call.span.get_span_context())

    def returned(self, group: str, step: Step, result: wire.StepResult) -> None:
        """Before its result is applied."""
        self._metrics.vllm.step_returned(group)
        details = {}
        if step.drafts:
            chunks = zip(step.draws, result.counts, strict=True)
            accepted = [sampled - 1 for draws, sampled in chunks if draws > 1]
            drafted = sum(draft.depth for draft in step.drafts.values())
            self._metrics.count_drafts(drafted, accepted)
            details = {"draft_tokens": drafted, "accepted_tokens": sum(accepted)}
        self._end(group, step.number, details)

    def _end(self, group: str, number: int, details: dict[str, int], lost: bool = False) -> None:
        if not (step := self._open.pop((group, number), None)):
            return
        now = time.time_ns()
        step.span.set_attributes({f"shardline.{key}": value for key, value in details.items()})
        if lost:
            step.span.set_status(trace.StatusCode.ERROR, "its epoch ended")
        step.span.end(now)
        for call in step.calls:
            call.link(step.span, math.inf if lost else now - step.start)
        name = "lost step" if lost else "step"
        self._timeline.add(f"steps of {group}", name, step.start, now, **step.details, **details)

    def abandon(self, group: str) -> None:
        for key in [key for key in self._open if key[0] == group]:
            self._end(*key, {}, lost=True)

    def leave(self, call: Call) -> None:
        """Steps that are still in flight have linked to it, so it must link back now."""
        for step in self._open.values():
            if call in step.calls:
                step.calls.remove(call)
                call.link(step.span, time.time_ns() - step.start)
