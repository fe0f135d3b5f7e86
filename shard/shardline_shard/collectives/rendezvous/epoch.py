"""One epoch as a rank sees it: a store that the router relays, and an end to every wait."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from shardline_protos import stage_of
from shardline_protos import wire_pb2 as wire
from shardline_shard.progress import Progress

LOADING_SECONDS = 3600
"""How long to wait for a peer that may be loading. Its own watchdog sees that it makes progress."""

_SLICE_SECONDS = 0.05
_SLICES_TO_BLOCK = 5


class Epoch:
    def __init__(
        self,
        key: wire.Epoch,
        rank: wire.Rank,
        send: Callable[[wire.ToRouter], None],
        timeout: float,
        progress: Progress,
    ) -> None:
        self.key, self.rank, self.size, self.place = key, rank.index, rank.size, rank
        self.timeout = timeout  # for any one wait on a peer
        self.progress = progress
        self.ended = False
        self.all_reduce = ""  # set once formed
        self.broken = ""  # set if this rank gives up on its peers
        self.cannot_resize = ""  # set if it cannot load its partition for this epoch
        self.kept = wire.Kept()
        self.blocked = False  # whether a wait has gone on for a while
        self.masks: SimpleQueue[wire.Masks] = SimpleQueue()  # that followed their steps, in order
        self._send = send
        self._entries: dict[str, bytes] = {}
        self._endings: list[Callable[[], None]] = []
        self._changed = threading.Condition()

    @property
    def reports(self) -> bool:
        """Whether it is the rank that answers steps: the first of the last stage."""
        return self.rank == self.size - stage_of(self.place)[1].size

    def stage(self) -> "Epoch":
        """As the ranks of its own pipeline stage have it among themselves."""
        number, rank = stage_of(self.place)
        return _Among(self, f"stage {number}", rank, self.timeout) if self.place.stages else self

    def links(self) -> Iterator["Epoch"]:
        """As it has it with the rank that feeds it, and then with the rank that it feeds.

        A wait there may be for all earlier stages' work on a step, so it has longer.
        """
        step, timeout = stage_of(self.place)[1].size, self.timeout * self.place.stages
        for index, sender in (1, self.rank - step), (0, self.rank):
            if 0 <= sender < self.size - step:
                yield _Among(self, f"link {sender}", wire.Rank(index=index, size=2), timeout)

    def send(self, message: wire.ToRouter) -> None:
        message.epoch.CopyFrom(self.key)
        self._send(message)

    def put(self, key: str, value: bytes) -> None:
        self.send(wire.ToRouter(entry=wire.StoreEntry(key=key, value=value)))

    def get(self, key: str, timeout: float = 0) -> bytes:
        with self._changed:
            self.wait(
                lambda seconds: self._changed.wait_for(lambda: key in self._entries, seconds),
                f"a peer's {key}",
                timeout,
            )
            return self._entries[key]

    def receive(self, entry: wire.StoreEntry) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def check(self) -> None:
        if self.ended:
            raise ConnectionError("the epoch has ended")

    def wait(self, done_within: Callable[[float], bool], what: str, timeout: float = 0) -> None:
        """Waits in slices and counts them, so a pause of the whole machine costs just one."""
        timeout = timeout or self.timeout
        for slices in range(round(timeout / _SLICE_SECONDS)):
            self.check()
            self.blocked = slices >= _SLICES_TO_BLOCK
            if done_within(_SLICE_SECONDS):
                self.blocked = False
                return
            self.progress.ticks += 1
        raise ConnectionError(f"waited {timeout:g} s for {what}")

    def on_end(self, callback: Callable[[], None]) -> None:
        with self._changed:
            self._endings.append(callback)
            if self.ended:
                self.end()

    def end(self) -> None:
        with self._changed:
            self.ended = True
            while self._endings:
                self._endings.pop()()


class _Among(Epoch):
    """Some of an epoch's ranks, numbered anew, with keys of their own. The rest is the epoch's."""

    def __init__(self, whole: Epoch, name: str, rank: wire.Rank, timeout: float) -> None:
        self._whole, self._name = whole, name
        self.rank, self.size, self.timeout = rank.index, rank.size, timeout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def put(self, key: str, value: bytes) -> None:
        self._whole.put(f"{self._name}/{key}", value)

    def get(self, key: str, timeout: float = 0) -> bytes:
        return self._whole.get(f"{self._name}/{key}", timeout)

    def wait(self, done_within: Callable[[float], bool], what: str, timeout: float = 0) -> None:
        self._whole.wait(done_within, what, timeout or self.timeout)
