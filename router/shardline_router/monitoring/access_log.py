"""One line for each request. A listener opens its entry, and the call that it makes fills it in."""

import logging
import re
import time
import uuid
from contextvars import ContextVar

from shardline_router.model import ServedModel
from shardline_router.monitoring.calls import Call

log = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
_FIT_TO_ECHO = re.compile(r"[ -~]{1,256}")


def request_id(given: str) -> str:
    """It is only a label for the client: nothing is looked up by it."""
    return given if _FIT_TO_ECHO.fullmatch(given) else uuid.uuid4().hex


class Entry:
    """From now on it is `current` in this task, and in those that it starts."""

    def __init__(self, label: str, method: str, route: str, client: str = "") -> None:
        self.client = client
        self.call: Call | None = None
        self._arrived = time.time_ns()
        self._named = {"request_id": label, "method": method[:20], "route": route[:200]}
        current.set(self)

    def write(self, status: int | str, model: ServedModel) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        fields: dict[str, object] = {**self._named, "status": status}
        if self.call:
            fields |= self._describe(self.call, model)
        fields["total_ms"] = _milliseconds(self._arrived, time.time_ns())
        if self.client:
            fields["client"] = self.client
        if self.call and self.call.span.get_span_context().trace_flags.sampled:
            fields["trace_id"] = f"{self.call.span.get_span_context().trace_id:032x}"
        log.info("request", extra={"fields": fields})

    def _describe(self, call: Call, model: ServedModel) -> dict[str, object]:
        fields: dict[str, object] = {}
        if call.error:  # by its code alone, since its message may quote the request
            fields["error"] = call.error.reason or call.error.code.name
        if not (streams := call.streams):
            return fields
        sequences = [stream.sequence for stream in streams]
        fields |= {
            "model": model.name_of(sequences[0].request),
            "outcome": ",".join(sorted({stream.outcome for stream in streams})),
            "prompt_tokens": sum(len(sequence.request.prompt) for sequence in sequences),
            "cached_tokens": sum(sequence.cached_tokens for sequence in sequences),
            "output_tokens": sum(stream.new_tokens for stream in streams),
        }
        if scheduled := [s.times.scheduled for s in streams if s.times.scheduled]:
            fields["queue_ms"] = _milliseconds(streams[0].times.queued, min(scheduled))
        if began := [s.times.first_token for s in streams if s.times.first_token]:
            fields["first_token_ms"] = _milliseconds(self._arrived, min(began))
        return fields


current: ContextVar[Entry | None] = ContextVar("entry", default=None)


def _milliseconds(start: int, end: int) -> float:
    return round((end - start) / 1e6, 1)
