"""One epoch as a rank sees it: a store that the router relays, and an end to every wait."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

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
        self.key, self.rank, self.size = key, rank.index, rank.size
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
