"""Rendezvous through the router. No rank hosts it, so any of them may die."""

from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store

from shardline_shard.collectives.rendezvous.epoch import Epoch


def exchange(epoch: Epoch, topic: str, value: bytes, timeout: float = 0) -> list[bytes]:
    """Every rank's value, in rank order. A topic serves once in an epoch."""
    if epoch.size == 1:
        return [value]
    epoch.put(f"{topic}/{epoch.rank}", value)
    return [epoch.get(f"{topic}/{peer}", timeout) for peer in range(epoch.size)]


class RelayedStore(Store):
    """For torch's process groups. Keep a reference: C++ does not keep the Python half alive."""

    def __init__(self, epoch: Epoch) -> None:
        super().__init__()
        self._epoch = epoch

    def set(self, key: str, value: Any) -> None:
        self._epoch.put(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._epoch.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._epoch.get(key)
