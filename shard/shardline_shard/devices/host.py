"""What the devices that compute in the host's own memory have in common."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline_shard import host
from shardline_shard.collectives.cpu.forming import form_link
from shardline_shard.collectives.pipeline import Link
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError, format_bytes
from shardline_shard.settings import ShardSettings


class HostDevice(Device):
    place = torch.device("cpu")
    step_tokens, rows, cache_tokens = 256, 128, 65_536
    swap_bytes = 4 << 30

    def __init__(self, settings: ShardSettings) -> None:
        self._settings = settings

    def weight_room(self, ranks: int, held: int) -> int:
        return host.free_memory() + held

    def cache_room(self, warm_up: Callable[[], None]) -> int:
        # Pages are committed only when first written, so free memory does not show other claims.
        settings = self._settings
        sharers = 1 if settings.kv_cache_tokens else 2 * max(settings.ranks, settings.local_shards)
        return host.free_memory() // sharers

    def link(self, pair: Epoch, carried: Tensor, in_flight: int) -> Link:
        return form_link(pair, self._settings, carried, in_flight)

    def lacks_room(self, what: str, needed: int, available: int) -> Exception:
        return StartError(
            f"rank {self._settings.rank} needs {format_bytes(needed)} for {what}, and has "
            f"{format_bytes(available)}, which is {format_bytes(needed - available)} short; "
            "give it more memory, or spread more ranks (--tp, -pp) over hosts"
        )
