"""Works out, on threads, which tokens each constrained sequence may draw next.

A sequence's next mask is begun as soon as its last token is back, while its group is computing the
step that will need it. Most masks take microseconds, and those of one step are computed in a single
call that drops the GIL. That call is as slow as its slowest grammar, so a new grammar is first
timed alone, as is each of a batch that took too long. One that proves slow is marked as lagging:
no step waits for it. The slowest have other threads.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from grpc import StatusCode

from shardline_router.errors import RequestError
from shardline_router.scheduling.sequence import Sequence
from shardline_router.text.grammars import advance_together
from shardline_router.text.restriction import DeadEndError

log = logging.getLogger(__name__)

_TRIAL_MASKS = 4  # that must be quick, one after another, for a grammar to join the batch
_LAGGING_MASKS = 16  # and for a slow one to be waited for again
_MOST_ON_TRIAL = 16  # in one step, since each must win the GIL from the event loop
# What is slow depends on the time between a sequence's tokens, in which its mask can hide.
_SLOW_SECONDS, _SLOW_SHARE = 1e-3, 1 / 8
_SLOW_LANE_SECONDS = 0.01
_SLOW_BATCH_SECONDS, _SLOW_BATCH_SHARE = 5e-3, 1 / 2


@dataclass(slots=True)
class _Record:
    """How a sequence's masks have gone."""

    asked: float = field(default_factory=time.monotonic)  # when the last was
    pace: float = 0  # seconds between the last two
    on_trial: int = _TRIAL_MASKS  # masks still to be timed alone
    lagging: int = 0  # masks still to go without being waited for
    seconds: float = 0  # that its last mask took, if that was timed alone


_Masks = list[bytes | RequestError]


class Masker:
    def __init__(self, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called on the event loop when there is something to collect."""
        self._on_ready = on_ready
        self._records: dict[Sequence, _Record] = {}
        self._done: deque[tuple[list[Sequence], Future[tuple[_Masks, float]]]] = deque()
        self._quick_lanes = ThreadPoolExecutor(4, "mask")
        self._slow_lanes = ThreadPoolExecutor(2, "mask-slow")

    def add(self, sequence: Sequence) -> None:
        """Begins its first mask, if it needs masks."""
        if sequence.constrained:
            self._records[sequence] = _Record()
            self._submit(self._quick_lanes, [sequence], advance=False)

    def remove(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    def advance(self, sequences: Iterable[Sequence]) -> None:
        """Begins the masks that follow the one token that each of these has just got."""
        if not self._records:
            return
        batch, places, now = [], _MOST_ON_TRIAL, time.monotonic()
        for sequence in sequences:
            if not (record := self._records.get(sequence)):
                continue
            record.pace, record.asked = now - record.asked, now
            if (
                record.lagging
            ):  # Most have had one costly mask, and should not queue with the worst.
                is_slow = record.seconds > _SLOW_LANE_SECONDS
                self._submit(self._slow_lanes if is_slow else self._quick_lanes, [sequence])
            elif record.on_trial and places:
                places -= 1
                self._submit(self._quick_lanes, [sequence])
            else:
                batch.append(sequence)
        if batch:
            self._submit(self._quick_lanes, batch)

    def collect(self) -> list[tuple[Sequence, RequestError]]:
        """Gives sequences the masks that are done. Returns those that can go no further."""
        failures = []
        while self._done:
            sequences, future = self._done.popleft()
            masks, seconds = future.result()
            for sequence, mask in zip(sequences, masks, strict=True):
                if not (record := self._records.get(sequence)):
                    continue
                if isinstance(mask, RequestError):
                    failures.append((sequence, mask))
                    continue
                record.seconds = seconds if len(sequences) == 1 else 0
                overdue = sequence.lagging and not record.lagging  # Its step went on without it.
                _judge(record, math.inf if overdue else seconds, alone=len(sequences) == 1)
                sequence.mask, sequence.lagging = mask, bool(record.lagging)
        return failures

    def _submit(
        self, lanes: ThreadPoolExecutor, sequences: list[Sequence], advance: bool = True
    ) -> None:
        future = lanes.submit(compute_masks, sequences, advance)
        future.add_done_callback(partial(self._finish, asyncio.get_running_loop(), sequences))

    def _finish(
        self,
        loop: asyncio.AbstractEventLoop,
        sequences: list[Sequence],
        future: Future[tuple[_Masks, float]],
    ) -> None:
        self._done.append((sequences, future))
        if not loop.is_closed():
            loop.call_soon_threadsafe(self._on_ready)


def _judge(record: _Record, seconds: float, alone: bool) -> None:
    if not alone:
        if seconds > max(_SLOW_BATCH_SECONDS, record.pace * _SLOW_BATCH_SHARE):
            record.on_trial = _TRIAL_MASKS
    elif seconds > max(_SLOW_SECONDS, record.pace * _SLOW_SHARE):
        record.on_trial, record.lagging = _TRIAL_MASKS, _LAGGING_MASKS
    elif record.lagging:
        record.lagging -= 1
    elif record.on_trial:
        record.on_trial -= 1


def compute_masks(sequences: list[Sequence], advance: bool) -> tuple[_Masks, float]:
    """On a thread. No sequence gets a token until it has this mask, so nothing here changes."""
    # A thread's own time is not blurred by a busy machine, but a batch runs on other threads.
    clock = time.thread_time if len(sequences) == 1 else time.monotonic
    start = clock()
    try:
        if advance:
            advance_together([(g, s.tokens[-1]) for s in sequences if (g := s.request.grammar)])
        masks = [_mask(sequence) for sequence in sequences]
    except Exception:  # or they would wait for ever
        log.exception("computing masks failed")
        masks = [RequestError("computing a mask failed", StatusCode.INTERNAL) for _ in sequences]
    return masks, clock() - start


def _mask(sequence: Sequence) -> bytes | RequestError:
    request, grammar = sequence.request, sequence.request.grammar
    mask = grammar.mask() if grammar else None
    if grammar and grammar.error:
        return RequestError(f"the grammar cannot be enforced further: {grammar.error}")
    try:
        if request.restriction:
            mask = request.restriction.mask(sequence.tokens, len(request.prompt), mask)
    except DeadEndError as error:
        return RequestError(str(error))
    assert mask is not None
    return mask
