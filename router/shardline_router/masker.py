"""Works out, on threads, which tokens each constrained sequence may draw next.

A sequence's next mask is begun as soon as its last token is back, while its group is computing the
step that will need it. Most masks take microseconds, and those of one step are computed in a single
call that drops the GIL. That call is as slow as its slowest grammar, so a new grammar is first
timed alone, as is each of a batch that took too long. One that proves slow is marked as lagging:
no step waits for it. The slowest have other threads.

A step with drafts needs a mask after each. Those are begun once the first mask is there.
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
from typing import NamedTuple

from grpc import StatusCode

from shardline_router.errors import RequestError
from shardline_router.masks import forced_tokens, look_ahead, next_masks
from shardline_router.scheduling.sequence import Lookahead, Sequence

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


class _Found(NamedTuple):
    mask: bytes
    forced: list[int]
    lookahead: Lookahead | None = None


_Masks = list[_Found | RequestError]
_Work = Callable[[list[Sequence]], tuple[_Masks, float]]  # with the seconds for a mask of each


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
            self._submit(self._quick_lanes, [sequence])

    def remove(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    def advance(self, sequences: Iterable[Sequence]) -> None:
        """Begins the masks that follow the tokens that each of these has just got."""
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

    def look_ahead(self, drafts: dict[Sequence, list[int]]) -> None:
        """Begins the masks that follow drafts. Meanwhile each sequence is without its next one."""
        masks = [sequence.mask or b"" for sequence in drafts]
        for sequence in drafts:
            sequence.mask = None
        self._submit(self._quick_lanes, [*drafts], partial(_find_ahead, masks, [*drafts.values()]))

    def collect(self) -> list[tuple[Sequence, RequestError]]:
        """Gives sequences the masks that are done. Returns those that can go no further."""
        failures = []
        while self._done:
            sequences, future = self._done.popleft()
            masks, seconds = future.result()
            for sequence, found in zip(sequences, masks, strict=True):
                if not (record := self._records.get(sequence)):
                    continue
                if isinstance(found, RequestError):
                    failures.append((sequence, found))
                    continue
                record.seconds = seconds if len(sequences) == 1 else 0
                overdue = sequence.lagging and not record.lagging  # Its step went on without it.
                _judge(record, math.inf if overdue else seconds, alone=len(sequences) == 1)
                sequence.mask, sequence.forced, sequence.lookahead = found
                sequence.lagging = bool(record.lagging)
        return failures

    def _submit(
        self, lanes: ThreadPoolExecutor, sequences: list[Sequence], work: _Work | None = None
    ) -> None:
        future = lanes.submit(_guarded, work or _find_next, sequences)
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


def _guarded(work: _Work, sequences: list[Sequence]) -> tuple[_Masks, float]:
    try:
        return work(sequences)
    except Exception:  # or they would wait for ever
        log.exception("computing masks failed")
        return [RequestError("computing a mask failed", StatusCode.INTERNAL) for _ in sequences], 0


def _find_next(sequences: list[Sequence]) -> tuple[_Masks, float]:
    start = (clock := _clock(sequences))()
    masks = next_masks(sequences)
    seconds = clock() - start
    return [
        _Found(mask, forced_tokens(sequence, mask)) if isinstance(mask, bytes) else mask
        for sequence, mask in zip(sequences, masks, strict=True)
    ], seconds


def _find_ahead(
    masks: list[bytes], drafts: list[list[int]], sequences: list[Sequence]
) -> tuple[_Masks, float]:
    start = (clock := _clock(sequences))()
    found: _Masks = [
        _Found(mask, sequence.forced, look_ahead(sequence, mask, own))
        for sequence, mask, own in zip(sequences, masks, drafts, strict=True)
    ]
    return found, (clock() - start) / (1 + max(map(len, drafts)))


def _clock(sequences: list[Sequence]) -> Callable[[], float]:
    """A thread's own time is not blurred by a busy machine, but a batch runs on other threads."""
    return time.thread_time if len(sequences) == 1 else time.monotonic
