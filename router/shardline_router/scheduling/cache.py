"""Page accounting for one group: whether a sequence fits, what of it is cached, what can be freed.

A sequence has a page table for each kind of layer, and all tables draw on one pool. A table for
full attention keeps every page. One for a sliding window gives up the pages behind the window.
Recurrent layers have no table: states.py has what they keep.
"""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from shardline_protos import PAGE_TOKENS, STATES_PER_SEQUENCE, steps_in_flight
from shardline_protos import wire_pb2 as wire
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.states import Trail
from shardline_router.scheduling.tiers import Stores

# A GPU copies each snapshot to the host, so it takes few. On CPU one costs nothing.
_VOLATILE_SNAPSHOT_TOKENS = 256
_TEMPLATE_TOKENS = 8  # at the end of a chat's prompt, that its next turn may write differently


@dataclass(slots=True)
class PageTable:
    first: int  # the index of the first page that it still holds
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(slots=True)
class Allocation:
    """A running sequence's pages."""

    tables: list[PageTable]
    room: int  # how many tokens every table has pages for
    cached: int  # how many tokens they held from the start
    trail: Trail | None
    unsent: list[tuple[int, int, int]] = field(default_factory=list)  # table, index, page
    drafted: int = 0  # how many of its first pages are known to hold a draft model's layers


class KvCache:
    def __init__(self, capacity: wire.Capacity, weights: tuple[str, ...], stores: Stores) -> None:
        self.stores, self.tiers, self.pool = stores, stores.pages, stores.pages.pages
        self.limit = longest_sequence(capacity)
        self._capacity, self._weights = capacity, weights
        self._windows = capacity.windows[:]

    def cached_pages(self, sequence: Sequence) -> int:
        """The length of its longest prefix that every kind of layer can serve."""
        count = self._in_tables(sequence, sequence.reusable_pages)
        while self._capacity.states and count:
            has_state = (
                n
                for n in range(count, 0, -1)
                if self.stores.states.has(self._state_key(sequence, n))
            )
            if (latest := next(has_state, 0)) == count:
                break
            count = self._in_tables(sequence, latest)
        return count

    def _in_tables(self, sequence: Sequence, count: int) -> int:
        """The same, of at most so many pages, for all but recurrent layers."""
        for table, window in enumerate(self._windows):
            if not window:
                count = len([*takewhile(self.tiers.has, self._keys(sequence, table, 0, count))])
        # A window needs only the last pages. One that it lacks rules out every prefix that has it.
        for index in reversed(range(count)):
            needing = [
                n for n, w in enumerate(self._windows) if w and index >= _first_seen(w, count)
            ]
            if not needing:
                break
            if not all(self.tiers.has(self._key(sequence, table, index)) for table in needing):
                count = index
        return count

    def same_page(self, one: Sequence, other: Sequence, index: int) -> bool:
        """Whether either could use the other's copy of it."""
        return self._key(one, 0, index) == self._key(other, 0, index)

    def fits_beside(self, sequence: Sequence, cached: int, others: list[Allocation]) -> bool:
        """Whether it would surely get its pages if only these others held any."""
        firsts = [_first_seen(window, cached) for window in self._windows]
        held = sum(len(table.pages) + 1 for each in others for table in each.tables)
        return held + sum(self._ends(sequence, firsts)) - sum(firsts) <= self.pool.size

    def allocate(self, sequence: Sequence, cached: int, running: int) -> Allocation | None:
        """Pages for its tokens so far, or for as many as a window holds at once. None if that
        would leave the running sequences no room to grow: they would only preempt it."""
        firsts = [_first_seen(window, cached) for window in self._windows]
        keys = [[*self._keys(sequence, n, first, cached)] for n, first in enumerate(firsts)]
        ends = self._ends(sequence, firsts)
        wanted = [key for each in keys for key in each]
        if not self._can_spare(running, sum(ends) - cached * len(ends) + self.tiers.cost(wanted)):
            return None
        states = self.stores.states.pages
        if states.size and (
            states.available < 2 or STATES_PER_SEQUENCE * (running + 1) > states.size
        ):
            return None
        trail = self._start_trail(sequence, cached) if states.size else None
        tails = self._take_tails(sequence, cached)
        found = self.tiers.share(wanted)
        tables = [
            PageTable(first, [*map(found.__getitem__, each), *tails[n : n + 1]])
            for n, (first, each) in enumerate(zip(firsts, keys, strict=True))
        ]
        for table, end in zip(tables, ends, strict=True):
            table.pages += [self.tiers.allocate() for _ in range(table.end, end)]
        tokens = len(sequence.tokens) - 1 if tails else cached * PAGE_TOKENS
        return Allocation(tables, self._room(tables), tokens, trail)

    def grow(self, allocation: Allocation, tokens: int, running: int = 0) -> bool:
        """Makes room for so many tokens in all, if that leaves so many sequences room to grow."""
        tables, end = allocation.tables, _pages(tokens)
        if not self._can_spare(running, sum(max(end - table.end, 0) for table in tables)):
            return False
        for number, table in enumerate(tables):
            for index in range(table.end, end):
                table.pages.append(self.tiers.allocate())
                allocation.unsent.append((number, index, table.pages[-1]))
        allocation.room = self._room(tables)
        return True

    def advance(self, allocation: Allocation, sequence: Sequence, start: int, end: int) -> None:
        """Shares the pages that these computed tokens have filled, and slides the windows."""
        full = end // PAGE_TOKENS
        if allocation.trail:
            allocation.trail.commit(end, partial(self._state_key, sequence))
        for number, table in enumerate(allocation.tables):
            for index in range(max(start // PAGE_TOKENS, table.first), full):
                page = table.pages[index - table.first]
                self.tiers.publish(page, self._key(sequence, number, index))
            if behind := _first_seen(self._windows[number], full) - table.first:
                self.tiers.release(table.pages[:behind])
                table.first, table.pages = table.first + behind, table.pages[behind:]

    def find_drafted(self, allocation: Allocation) -> int:
        """How many of its first tokens a draft model has seen, for this sequence or another."""
        while allocation.drafted < allocation.cached // PAGE_TOKENS and (
            pages := self._lasting_pages(allocation, allocation.drafted)
        ):
            if not self.pool.drafted.issuperset(pages):
                break
            allocation.drafted += 1
        return allocation.drafted * PAGE_TOKENS

    def mark_drafted(self, allocation: Allocation, tokens: int) -> None:
        while allocation.drafted < tokens // PAGE_TOKENS:
            self.pool.drafted.update(self._lasting_pages(allocation, allocation.drafted))
            allocation.drafted += 1

    def set_aside(self, allocation: Allocation, sequence: Sequence, computed: int) -> None:
        """Lets an interrupted sequence find all of its pages again, even the partly filled ones."""
        self.advance(allocation, sequence, 0, computed)  # Some may have had twins, since evicted.
        if computed == len(sequence.tokens) - 1 and computed % PAGE_TOKENS:
            for table, key in zip(allocation.tables, self._tail_keys(sequence), strict=True):
                self.pool.publish(table.pages[computed // PAGE_TOKENS - table.first], key)

    def release(self, allocation: Allocation) -> None:
        """Interleaved, so that eviction shortens a prefix in all of its tables together."""
        held = [entry for t in allocation.tables for entry in enumerate(t.pages, t.first)]
        self.tiers.release([page for _, page in sorted(held)])
        if allocation.trail:
            allocation.trail.release()

    def _lasting_pages(self, allocation: Allocation, index: int) -> list[int]:
        """Those of the tables without a window, which is where a drafter's layers are."""
        tables = zip(allocation.tables, self._windows, strict=True)
        return [table.pages[index] for table, window in tables if not window]

    def _ends(self, sequence: Sequence, firsts: list[int]) -> list[int]:
        """Where each of its tables ends on admission."""
        return [
            min(_pages(len(sequence.tokens)), first + _most_held(window, self._capacity))
            for first, window in zip(firsts, self._windows, strict=True)
        ]

    def _start_trail(self, sequence: Sequence, cached: int) -> Trail:
        """It stops where it parts from an earlier sequence, and where a later one may from it."""
        last = len(sequence.tokens) - 1
        pages = (
            self._in_tables(sequence, sequence.reusable_pages),
            last // PAGE_TOKENS,
            (last - _TEMPLATE_TOKENS) // PAGE_TOKENS,
        )
        stops = {n * PAGE_TOKENS for n in pages if sequence.high_water_mark < last}
        key = self._state_key(sequence, cached) if cached else None
        interval = _VOLATILE_SNAPSHOT_TOKENS if self._capacity.volatile else PAGE_TOKENS
        return Trail(self.stores.states, cached * PAGE_TOKENS, key, stops, interval)

    def _can_spare(self, sequences: int, pages: int) -> bool:
        """Whether so many pages could be taken, and leave each sequence one to grow into."""
        return pages + sequences * len(self._windows) <= self.pool.available

    def _take_tails(self, sequence: Sequence, cached: int) -> list[int]:
        """The partly filled pages that were set aside for it, if they follow on from `cached`."""
        resumes = sequence.high_water_mark and cached == (len(sequence.tokens) - 1) // PAGE_TOKENS
        if not resumes or sequence.scoring_prompt or self._capacity.states:
            return []
        found = map(self.pool.find, self._tail_keys(sequence))
        tails = [page for page in found if page is not None]
        if len(tails) < len(self._windows):
            return []
        for page in tails:
            self.pool.hold(page)
            self.pool.unpublish(page)  # It will write to them.
        return tails

    def _tail_keys(self, sequence: Sequence) -> list[bytes]:
        key = sequence.tail_key(self._weights)
        return [key + bytes([table, sequence.is_long]) for table in range(len(self._windows))]

    def _keys(self, sequence: Sequence, table: int, first: int, end: int) -> Iterator[bytes]:
        return (self._key(sequence, table, index) for index in range(first, end))

    def _key(self, sequence: Sequence, table: int, index: int) -> bytes:
        return sequence.page_key(index, self._weights) + bytes([table, sequence.is_long])

    def _state_key(self, sequence: Sequence, pages: int) -> bytes:
        return self._key(sequence, 0, pages - 1)

    def _room(self, tables: list[PageTable]) -> int:
        return min((table.end * PAGE_TOKENS for table in tables), default=self.limit)


def longest_sequence(capacity: wire.Capacity) -> int:
    """In tokens, if it has the whole cache."""
    most = [_most_held(window, capacity) for window in capacity.windows]
    lengths = range(_pages(capacity.sequence_tokens) + 1)
    pages = bisect(lengths, capacity.pages, key=lambda n: sum(min(n, each) for each in most)) - 1
    return min(pages * PAGE_TOKENS, capacity.sequence_tokens)


def _most_held(window: int, capacity: wire.Capacity) -> int:
    """A window slides only as results come back, a page at a time, and may start within one."""
    if not window:
        return _pages(capacity.sequence_tokens)
    return _pages(window + steps_in_flight(capacity) * capacity.step_tokens) + 2


def _first_seen(window: int, pages: int) -> int:
    """The first page that the token after so many full pages can see."""
    return max(pages * PAGE_TOKENS + 1 - window, 0) // PAGE_TOKENS if window else 0


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
