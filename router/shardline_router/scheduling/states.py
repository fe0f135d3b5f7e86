"""Recurrent states: a sequence works on one, and leaves snapshots behind it.

A step updates its state in place, so after a death nobody knows how far that state got, and it is
never used again. A snapshot is a state that was left as it stood at the end of a page: the next
step read it and wrote to a fresh slot. Once its own step has returned, it is cached under that
page's key. A prefix hit and a recovery both start from one, so no token is ever applied twice.

A step with drafts also leaves the state before each in a spare slot, and the shard copies the right
one back if it rejects any. The slot then holds an earlier state than was planned for it.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from shardline_protos import PAGE_TOKENS
from shardline_router.scheduling.tiers import Tiers

_LASTING_TOKENS = 1024  # between the snapshots that a long prompt leaves in the cache
_DRAFTING_TOKENS = 64  # between the ends of pages at which drafts stop short, to leave a snapshot


class Snapshot(NamedTuple):
    tokens: int
    slot: int
    lasting: bool  # whether others may want it once its sequence has a later one


class Trail:
    """A running sequence's states."""

    def __init__(
        self, tiers: Tiers, start: int, key: bytes | None, stops: set[int], interval: int
    ) -> None:
        """It starts from the snapshot that has `key`, if any. It leaves one at each of the `stops`,
        where others are likely to branch off, and for its own sake at each `interval`."""
        self._tiers, self._interval = tiers, interval
        self._stops = sorted(stop for stop in stops if stop > start)
        self._snapshots = deque([Snapshot(start, tiers.share([key])[key], True)] if key else [])
        self._target = tiers.allocate()
        self._source = self._snapshots[0].slot if key else self._target

    def shorten(self, start: int, count: int, backlog: int) -> int:
        """A chunk can leave a snapshot only where it ends."""
        if self._stops and self._stops[0] <= start + count:
            return self._stops[0] - start
        past_page = (start + count) % PAGE_TOKENS
        return count - past_page if past_page < count < backlog else count

    def most_drafts(self, start: int) -> int:
        """After the token at `start`. Were drafts to leap every page's end, none would be kept."""
        return -(start + 1) % max(self._interval, _DRAFTING_TOKENS)

    def reject(self, computed: int) -> None:
        """The step that began at `computed` fell short, so no snapshot planned since is one."""
        while self._snapshots and self._snapshots[-1].tokens > computed:
            slot = self._snapshots.pop().slot
            if slot == self._source:  # The next step has yet to read it.
                slot, self._target = self._target, slot
            self._tiers.release([slot])

    def take(self, start: int, end: int) -> tuple[int, int]:
        """The slots that a chunk reads and writes. With no slot to spare, it leaves no snapshot."""
        slots, self._source = (self._source, self._target), self._target
        at_stop = end in self._stops[:1]
        del self._stops[:at_stop]
        due = end % self._interval == 0 or (end % PAGE_TOKENS == 0 and end - start > 1)
        if (at_stop or due) and self._tiers.pages.available:
            is_far = end - start > 1 and end // _LASTING_TOKENS > start // _LASTING_TOKENS
            self._snapshots.append(Snapshot(end, self._target, at_stop or is_far))
            self._target = self._tiers.allocate()
        return slots

    def commit(self, computed: int, key_at: Callable[[int], bytes]) -> None:
        """Caches its last snapshot that is now whole, and lets go of those before it."""
        snapshots = self._snapshots
        while len(snapshots) > 1 and snapshots[1].tokens <= computed:
            _, slot, lasting = snapshots.popleft()
            if not lasting:
                self._tiers.pages.unpublish(slot)
            self._tiers.release([slot])
        if snapshots and snapshots[0].tokens <= computed:
            self._tiers.publish(snapshots[0].slot, key_at(snapshots[0].tokens // PAGE_TOKENS))

    def release(self) -> None:
        self._tiers.release([self._target, *(snapshot.slot for snapshot in self._snapshots)])
