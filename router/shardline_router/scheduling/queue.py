"""The sequences that wait for a row: the most urgent first, and otherwise in order of arrival."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from shardline_router.scheduling.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._lines: dict[int, OrderedDict[Sequence, None]] = {}  # by priority, and none empty
        self._priorities: list[int] = []  # their keys, in order
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(map(self._lines.__getitem__, self._priorities))

    @property
    def first(self) -> Sequence:
        return next(iter(self._lines[self._priorities[0]]))

    def add(self, sequence: Sequence, ahead: bool = False) -> None:
        """`ahead` puts it before the others of its priority."""
        if (line := self._lines.get(sequence.priority)) is None:
            line = self._lines[sequence.priority] = OrderedDict()
            insort(self._priorities, sequence.priority)
        self._length += sequence not in line
        line[sequence] = None
        line.move_to_end(sequence, last=not ahead)

    def discard(self, sequence: Sequence) -> None:
        if (line := self._lines.get(sequence.priority)) and sequence in line:
            del line[sequence]
            self._length -= 1
            if not line:
                del self._lines[sequence.priority]
                self._priorities.remove(sequence.priority)
