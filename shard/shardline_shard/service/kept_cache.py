"""Carries the KV cache from one epoch into the next, and tells the router how much has survived."""

import hashlib
import logging
import os
from contextlib import ExitStack

from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.rendezvous.epoch import LOADING_SECONDS, Epoch
from shardline_shard.collectives.rendezvous.mailbox import pass_around
from shardline_shard.collectives.rendezvous.store import exchange
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError
from shardline_shard.holdings import Holdings, describe, same_file
from shardline_shard.runner import host_memory
from shardline_shard.runner.caches import Counts
from shardline_shard.runner.host_memory import Mapping, Stamp
from shardline_shard.runner.runner import Runner
from shardline_shard.settings import ShardSettings

log = logging.getLogger(__name__)


class KeptCache:
    """It lasts as long as its runner. The memory lasts as long as anyone's holdings have it."""

    def __init__(
        self, runner: Runner, device: Device, holdings: Holdings, settings: ShardSettings
    ) -> None:
        self._runner, self._layout, self._device = runner, runner.layout, device
        self._holdings, self._wanted = holdings, runner.capacity
        self._swap_space = settings.swap_space
        shapes = [(entry.heads.total, entry.width, n) for entry, n in self._layout.depths.items()]
        layers = self._layout.layers, self._layout.tables, self._layout.windows
        facts = runner.weights, shapes, layers, device.volatile
        flags = settings.kv_cache_tokens, settings.swap_space, self._wanted.sequence_tokens
        self._format = hashlib.blake2b(repr((facts, flags)).encode(), digest_size=16).digest()
        self._mapped: tuple[int, ...] = ()  # its inode and sizes
        self._pinned, self._claimed = ExitStack(), ExitStack()
        self._device_epoch = wire.Epoch()  # the last to write to volatile pages

    def join(self, epoch: Epoch) -> wire.Kept:
        """Every rank calls it, once all of them have left their last epoch."""
        memory = self._choose_memory(epoch)
        stamps = host_memory.read_stamps(memory.fd, self._layout)
        own = [stamps[head] for head in host_memory.own_heads(self._layout)]
        sizes = self._agree_on_sizes(epoch, own or stamps)
        self._claimed.callback(os.close, host_memory.claim(memory))
        if self._mapped != (memory.inode, *sizes):
            self._map(epoch, memory, Counts(*sizes[:2]), Counts(*sizes[2:]))
        exchange(epoch, "mapped", b"", LOADING_SECONDS)

        self._stamp = Stamp(self._format, epoch.key.router, epoch.key.number, *sizes)
        ours = [s.epoch if s == self._stamp._replace(epoch=s.epoch) else 0 for s in own]
        on_host = min(ours, default=epoch.key.number)
        if not self._device.volatile:
            return wire.Kept(pages=on_host, swap=on_host)
        same_router = self._device_epoch.router == epoch.key.router
        return wire.Kept(pages=self._device_epoch.number if same_router else 0, swap=on_host)

    def start_writing(self, epoch: Epoch) -> None:
        """With the first step: only then has the router taken in what `join` returned."""
        assert self._holdings.memory
        host_memory.write_stamps(self._holdings.memory.fd, self._layout, self._stamp)
        self._device_epoch = epoch.key

    def leave(self) -> None:
        """Only once the device has finished all that it was given."""
        self._claimed.close()

    def close(self) -> None:
        self._pinned.close()

    def _choose_memory(self, epoch: Epoch) -> wire.OpenFile:
        """The ranks of a host all take the one that was written to last."""
        own = self._holdings.memory
        if own and host_memory.is_claimed(own):
            log.warning(
                "a shard that was dropped is still alive, and could write to the KV cache when it "
                "wakes, so the cache is computed again; kill such a shard to keep it"
            )
            own = None
        if not own:
            self._holdings.hold_memory(own := host_memory.create())

        def last_written(fd: int) -> int:
            stamps = host_memory.read_stamps(fd, self._layout)
            return max((s.epoch for s in stamps if s.router == epoch.key.router), default=0)

        with pass_around(epoch, own.fd, "cache") as arrived:
            best = max((fd for _, fd in sorted(arrived.items())), key=last_written, default=own.fd)
            if not same_file(describe(best), own):
                self._holdings.hold_memory(own := describe(os.dup(best)))
        return own

    def _agree_on_sizes(self, epoch: Epoch, stamps: list[Stamp]) -> list[int]:
        """Sizes follow free memory, which changes, so a cache that exists keeps its own."""
        wanted = self._wanted
        resident = (0, 0) if self._device.volatile else (wanted.pages + 1, wanted.states)
        sizes = *resident, wanted.slots, wanted.state_slots
        if stamps and all(stamp.format == self._format for stamp in stamps):
            sizes = min((s.pages, s.states, s.slots, s.state_slots) for s in stamps)
        offers = [each.split() for each in exchange(epoch, "sizes", b"%d %d %d %d" % sizes)]
        return [min(map(int, each)) for each in zip(*offers, strict=True)]

    def _map(self, epoch: Epoch, memory: wire.OpenFile, resident: Counts, swapped: Counts) -> None:
        self._pinned.close()
        mapping = Mapping(memory.fd, self._layout, resident, swapped)
        capacity = wire.Capacity()
        capacity.CopyFrom(self._wanted)
        capacity.slots, capacity.state_slots = swapped
        if resident.pages:
            capacity.pages, capacity.states = resident.pages - 1, resident.states
        epoch.progress.enter(wire.PHASE_WARMING_UP)  # Pinning and compiling take long.
        try:
            for run in mapping.runs:
                self._pinned.enter_context(self._device.pinned(run))
        except StartError as error:
            if self._swap_space is not None:
                raise
            log.warning("%s; without it, the KV cache will not outlive a shard", error)
            self._pinned.close()
            mapping.slots, capacity.slots, capacity.state_slots = {}, 0, 0
        self._runner.use_memory(mapping.pages if resident.pages else None, mapping.slots, capacity)
        self._mapped = memory.inode, *resident, *swapped
        epoch.progress.enter(wire.PHASE_FORMING)
