"""Which of the adapters that were loaded at run time one group holds, and who waits for one.

A sequence whose adapter has no slot is parked, so it holds up no other. The adapter takes the slot
that has gone unused for longest. If all are in use, one is closed to new sequences until it is not.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from shardline_protos import wire_pb2 as wire
from shardline_router.adapters import LiveAdapter
from shardline_router.scheduling.sequence import Sequence


@dataclass
class _Slot:
    adapter: LiveAdapter | None = None
    ticket: int = field(default_factory=lambda: secrets.randbits(63) + 1)
    filled: bool = False
    closing: bool = False
    last_used: int = 0


class Residency:
    """It outlasts its group's epochs, so that a replacement is asked for the same adapters."""

    def __init__(self, first_number: int, slots: int) -> None:
        self.parked: dict[Sequence, LiveAdapter] = {}
        self._first_number, self._slots = first_number, [_Slot() for _ in range(slots)]
        self._clock = count(1)
        self.changed = False  # whether `wanted` has, for the caller to clear

    @property
    def is_closing(self) -> bool:
        return any(slot.closing for slot in self._slots)

    def wanted(self) -> list[wire.Wanted]:
        return [
            wire.Wanted(ticket=slot.ticket, model=slot.adapter.encode())
            if slot.adapter
            else wire.Wanted()
            for slot in self._slots
        ]

    def holds(self, adapter: LiveAdapter | None) -> bool:
        return any(slot.adapter is adapter and slot.filled for slot in self._slots)

    def admit(self, sequence: Sequence) -> bool:
        """Gives it its adapter's number here, or parks it."""
        if not (adapter := sequence.request.live_adapter):
            return True
        for number, slot in enumerate(self._slots, self._first_number):
            is_open = sequence.high_water_mark or not slot.closing
            if slot.adapter is adapter and slot.filled and is_open:
                sequence.adapter, slot.last_used = number, next(self._clock)
                self.parked.pop(sequence, None)
                return True
        self.parked[sequence] = adapter
        return False

    def interrupt(self) -> list[Sequence]:
        """The epoch has ended. Returns those that were parked."""
        for slot in self._slots:
            slot.filled = False
        parked, self.parked = self.parked, {}
        return [*parked]

    def hear(self, reports: list[wire.Report]) -> list[LiveAdapter]:
        """Takes in what all ranks say of their slots. Returns the adapters that have failed."""
        failed = []
        for index, slot in enumerate(self._slots):
            each = [report.slots[index] for report in reports if index < len(report.slots)]
            done = [fetched for fetched in each if fetched.ticket == slot.ticket and fetched.done]
            if not (adapter := slot.adapter) or slot.filled or len(done) < len(reports):
                continue
            self.changed = True  # A replacement is to get the very files that have been found.
            files = adapter.files or done[0].files[:]
            adapter.error = max(fetched.error for fetched in done)
            if not adapter.error and any(fetched.files[:] != files for fetched in done):
                adapter.error = f"the shards found different files at {adapter.spec.source}"
            if adapter.error:
                self._slots[index] = _Slot()
                failed.append(adapter)
            else:
                adapter.files, slot.filled, slot.last_used = files, True, next(self._clock)
        return failed

    def make_room(self, trials: Iterable[LiveAdapter], placed: Iterable[Sequence]) -> None:
        """Finds slots for what is waited for: new adapters, and then the oldest sequences'."""
        present = {slot.adapter for slot in self._slots}
        missing = dict.fromkeys(a for a in (*trials, *self.parked.values()) if a not in present)
        in_use = {sequence.request.live_adapter for sequence in placed} if missing else set()

        def is_busy(slot: _Slot) -> bool:
            return bool(slot.adapter) and slot.adapter in in_use

        ripe = [n for n, slot in enumerate(self._slots) if slot.filled or not slot.adapter]
        ripe.sort(key=lambda n: (is_busy(s := self._slots[n]), not s.closing, s.last_used))
        for slot in self._slots:
            slot.closing = False
        for adapter, index in zip(missing, ripe, strict=False):
            if is_busy(self._slots[index]):
                self._slots[index].closing = True
            else:
                self._slots[index], self.changed = _Slot(adapter), True
