"""Which biases a group's shards hold, so that each is sent once however many sequences have it."""

from itertools import count

from shardline_protos import wire_pb2 as wire
from shardline_router.bias import Bias


class BiasSlots:
    """A row keeps its slot until its next admission, so slots never outnumber rows."""

    def __init__(self) -> None:
        self._held: dict[Bias, int] = {}
        self._of_rows: dict[int, int] = {}

    def assign(self, row: int, bias: Bias | None, unsent: dict[int, wire.Bias]) -> int | None:
        """The slot for a row that is being admitted. If it must be filled, it joins `unsent`."""
        self._of_rows.pop(row, None)
        if not bias:
            return None
        if bias not in self._held:
            taken = set(self._of_rows.values())
            # The lowest, since a shard has memory for all up to the highest.
            free = next(slot for slot in count() if slot not in taken)
            self._held = {other: slot for other, slot in self._held.items() if slot != free}
            self._held[bias], unsent[free] = free, bias.packed
        slot = self._of_rows[row] = self._held[bias]
        return slot
