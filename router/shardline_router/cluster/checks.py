"""Whether a shard's message could be true. One that could not costs its sender, not the router."""

import math

from shardline_protos import STATES_PER_SEQUENCE
from shardline_protos import wire_pb2 as wire
from shardline_router.scheduling.scheduler import NO_TOKEN, Scheduler

MOST_RANKS = 4096
_MOST_PAGE_TABLES = 256  # A page's key has one byte for its table.
_ANY = 2**31 - 1
_CAPACITIES = {
    **dict.fromkeys(["pages", "step_tokens", "sequence_tokens", "draws"], (1, _ANY)),
    **dict.fromkeys(["states", "slots", "state_slots", "short_tokens"], (0, _ANY)),
    "rows": (1, 1 << 16),
    "stages": (0, MOST_RANKS),
}


def impossible_report(report: wire.Report, last: wire.Report, model: wire.Model) -> str:
    """What is wrong with its account of what it has loaded, if anything."""
    if not report.HasField("capacity"):
        return "it had loaded, and now reports no capacity" if last.HasField("capacity") else ""
    capacity, digests = report.capacity, 1 + len(model.adapters)
    for name, (least, most) in _CAPACITIES.items():
        if not least <= (value := getattr(capacity, name)) <= most:
            return f"its capacity has {value:,} {name}; that must be from {least} to {most:,}"
    if 0 < capacity.states < STATES_PER_SEQUENCE:
        return f"its capacity has {capacity.states} states; a sequence needs {STATES_PER_SEQUENCE}"
    if len(capacity.windows) > _MOST_PAGE_TABLES or min(capacity.windows, default=0) < 0:
        return f"its capacity has the windows {capacity.windows!s:.100}, which no model has"
    if len(report.weights) < digests:
        return f"it reports {len(report.weights)} digests of its weights, not {digests}"
    return ""


def result_fits(result: wire.StepResult, scheduler: Scheduler, vocabulary: int) -> bool:
    """A chunk that draws adds at least one token, and at most one for each draw."""
    if not scheduler.expects(result):
        return False
    counts, draws, token_ids = result.counts[:], scheduler.in_flight[0].draws, result.token_ids[:]
    chunks = zip(counts, draws, strict=True)
    return (
        (counts == draws or all(min(most, 1) <= count <= most for count, most in chunks))
        and sum(counts) == len(token_ids)
        and _within(token_ids, NO_TOKEN, vocabulary)
    )


def drafts_fit(drafts: wire.Drafts, scheduler: Scheduler, vocabulary: int) -> bool:
    step = next((each for each in scheduler.in_flight if each.number == drafts.number), None)
    owed = sum(d.depth for d in step.drafts.values() if d.token_ids is None) if step else 0
    return 0 < owed == len(drafts.token_ids) and _within(drafts.token_ids[:], 0, vocabulary)


def is_measured(timing: wire.Timing) -> bool:
    return all(0 <= each < math.inf for each in (timing.idle, timing.drafting, timing.verifying))


def _within(token_ids: list[int], least: int, end: int) -> bool:
    return not token_ids or least <= min(token_ids) <= max(token_ids) < end
