"""One epoch as a rank sees it: a store that the router relays, and an end to every wait."""

import threading
from collections.abc import Callable

from shardline_protos import wire_pb2 as wire
from shardline_shard.progress import Progress

_SLICE_SECONDS = 0.05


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
        self._send = send
        self._entries: dict[str, bytes] = {}
        self._endings: list[Callable[[], None]] = []
        self._changed = threading.Condition()

    def send(self, message: wire.ToRouter) -> None:
        message.epoch.CopyFrom(self.key)
        self._send(message)

    def put(self, key: str, value: bytes) -> None:
        self.send(wire.ToRouter(entry=wire.StoreEntry(key=key, value=value)))

    def get(self, key: str) -> bytes:
        with self._changed:
            self.wait(
                lambda seconds: self._changed.wait_for(lambda: key in self._entries, seconds),
                f"a peer's {key}",
            )
            return self._entries[key]

    def receive(self, entry: wire.StoreEntry) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def check(self) -> None:
        if self.ended:
            raise ConnectionError("the epoch has ended")

    def wait(self, done_within: Callable[[float], bool], what: str) -> None:
        """Waits in slices and counts them, so a pause of the whole machine costs just one."""
        for _ in range(round(self.timeout / _SLICE_SECONDS)):
            self.check()
            if done_within(_SLICE_SECONDS):
                return
            self.progress.ticks += 1
        raise ConnectionError(f"waited {self.timeout:g} s for {what}")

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
