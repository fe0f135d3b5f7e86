"""The KV cache's two tiers: the pages that attention reads, and the swap space in host memory.

Steps carry the copies between them. A copy counts from when it is planned, since steps run in
order, but it is sure to be whole on every rank only once its step has returned.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from shardline_protos import wire_pb2 as wire
from shardline_router.scheduling.pages import PagePool


@dataclass(slots=True)
class Copies:
    """One step's. Each maps a page to a slot of the swap space."""

    swap_out: dict[int, int] = field(default_factory=dict)
    swap_in: dict[int, int] = field(default_factory=dict)
    held: list[int] = field(default_factory=list)  # slots that must stay until the step returns


class Tiers:
    """For pages that outlive their shard. One is copied to a slot only as it is evicted."""

    def __init__(self, pages: PagePool, slots: PagePool) -> None:
        self.pages, self.slots = pages, slots
        self._planned = Copies()
        self._in_flight: deque[Copies] = deque()

    def has(self, key: bytes) -> bool:
        return self.pages.find(key) is not None or self.slots.find(key) is not None

    def cost(self, keys: list[bytes]) -> int:
        """By how much sharing these would lower the number of available pages."""
        return sum(not self.pages.is_held(self.pages.find(key)) for key in keys)

    def share(self, keys: list[bytes]) -> dict[bytes, int]:
        """Holds a page for each key. All are held before any is swapped in, which may evict."""
        pages, swapped = {}, {}
        for key in keys:
            if (page := self.pages.find(key)) is not None:
                self.pages.hold(page)
                pages[key] = page
            elif (slot := self.slots.find(key)) is not None:
                self.slots.hold(slot)
                swapped[key] = slot
        for key, slot in swapped.items():
            pages[key] = page = self.allocate()
            self.pages.publish(page, key)
            self._planned.swap_in[page] = slot
        self._planned.held += swapped.values()
        return pages

    def allocate(self) -> int:
        page, evicted = self.pages.allocate()
        self._planned.swap_in.pop(page, None)  # A slow peer's copy would land on what is to come.
        self._vacate(page, evicted)
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Call it only once the page's contents have been computed."""
        self.pages.publish(page, key)

    def release(self, pages: list[int]) -> None:
        self.pages.release(pages)

    @property
    def has_idle_work(self) -> bool:
        """Whether a step is worth sending for its copies alone."""
        return False

    def start_step(self, tokens: int) -> Copies:
        copies, self._planned = self._planned, Copies()
        self._in_flight.append(copies)
        return copies

    def end_step(self) -> None:
        self.slots.release(self._in_flight.popleft().held)

    def abandon_steps(self) -> None:
        """Forgets the targets of all copies that may not have been made."""
        self.start_step(0)
        while self._in_flight:
            for page in self._in_flight[0].swap_in:
                self.pages.unpublish(page)
            for slot in self._in_flight[0].swap_out.values():
                self.slots.unpublish(slot)
            self.end_step()

    def _vacate(self, page: int, evicted: bytes | None) -> None:
        if evicted is None:
            return
        if (slot := self.slots.find(evicted)) is not None:
            self.slots.hold(slot)  # which makes it the last to be evicted in turn
            self.slots.release([slot])
        elif self.slots.available:
            # Pages are evicted tail first, and slots are to go in the same order.
            self._planned.held.insert(0, self._swap_out(page, evicted))

    def _swap_out(self, page: int, key: bytes) -> int:
        slot, _ = self.slots.allocate()
        self.slots.publish(slot, key)
        self._planned.swap_out[page] = slot
        return slot


class Pace(NamedTuple):
    """A step's copies run beside its forward pass, and should not outlast it."""

    at_once: int
    tokens_for_another: int


_PAGES, _STATES = Pace(32, 8), Pace(1, 256)
_MOST_STEPS_BETWEEN = 8  # Copying a few pages with every decode would cost the host more.


class WriteThrough(Tiers):
    """For pages that die with their shard. Each is copied to a slot soon after it fills.

    The slot stays for as long as a sequence holds the page, so that a swap space which is too
    small for everything goes to the streams that a death would pause.
    """

    def __init__(self, pages: PagePool, slots: PagePool, pace: Pace = _PAGES) -> None:
        super().__init__(pages, slots)
        self._pace = pace
        self._unsaved: OrderedDict[int, bytes] = OrderedDict()
        self._slot_of: dict[int, int] = {}  # of each held page that has one
        self._steps_without = 0

    def share(self, keys: list[bytes]) -> dict[bytes, int]:
        pages = super().share(keys)
        for key in keys:
            self._protect(pages[key], key)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        super().publish(page, key)
        self._protect(page, key)

    def release(self, pages: list[int]) -> None:
        super().release(pages)
        freed = [page for page in pages if page in self._slot_of and not self.pages.is_held(page)]
        self.slots.release([self._slot_of.pop(page) for page in freed])

    @property
    def has_idle_work(self) -> bool:
        return bool(self._unsaved and self.slots.available)

    def start_step(self, tokens: int) -> Copies:
        self._steps_without += 1
        overdue = self._steps_without >= _MOST_STEPS_BETWEEN
        if overdue or not tokens or len(self._unsaved) >= self._pace.at_once:
            self._steps_without = 0
            most = max(self._pace.at_once, tokens // self._pace.tokens_for_another)
            while self.has_idle_work and len(self._planned.swap_out) < most:
                page, key = self._unsaved.popitem(last=False)
                if self.slots.find(key) is None:
                    self._planned.held.append(self._swap_out(page, key))
                if self.pages.is_held(page):
                    self._protect(page, key)
        return super().start_step(tokens)

    def abandon_steps(self) -> None:
        self._unsaved.clear()
        super().abandon_steps()

    def _vacate(self, page: int, evicted: bytes | None) -> None:
        self._unsaved.pop(page, None)

    def _protect(self, page: int, key: bytes) -> None:
        if page in self._slot_of or not self.slots.size:
            return
        if (slot := self.slots.find(key)) is None:
            self._unsaved[page] = key
        else:
            self.slots.hold(slot)
            self._slot_of[page] = slot


class Stores(NamedTuple):
    """All that a group's cache holds. Recurrent states have the same two tiers as pages."""

    pages: Tiers
    states: Tiers


def open_stores(
    capacity: wire.Capacity, last: Stores | None = None, resident: bool = True, swapped: bool = True
) -> Stores:
    """Carries on with those tiers of the `last` that are asked for, if still the right size."""

    def reopen(old: Tiers | None, size: int, slots: int, pace: Pace) -> Tiers:
        pools = (
            old.pages if old and resident and old.pages.size == size else PagePool(size),
            old.slots if old and swapped and old.slots.size == slots else PagePool(slots),
        )
        return WriteThrough(*pools, pace) if capacity.volatile else Tiers(*pools)

    return Stores(
        reopen(last.pages if last else None, capacity.pages, capacity.slots, _PAGES),
        reopen(last.states if last else None, capacity.states, capacity.state_slots, _STATES),
    )
