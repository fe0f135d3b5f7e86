"""How many pages the KV cache has, and how many slots its swap space."""

from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError, format_bytes
from shardline_shard.runner.caches import CacheLayout
from shardline_shard.settings import ShardSettings

_MOST_SLOTS_BY_DEFAULT = 1 << 16  # The router keeps a key for each, which tiny pages do not repay.


def count_pages(
    layout: CacheLayout,
    settings: ShardSettings,
    device: Device,
    capacity: wire.Capacity,
    room: int,
    shrunk: bool,
) -> int:
    """A group that has `shrunk` makes do with fewer than it was asked for."""
    page_bytes = layout.page_bytes
    fitting = room // page_bytes - 1 if page_bytes else 2**24
    tables = max(len(layout.windows), 1)  # Tokens take a page in each.
    wanted = settings.kv_cache_tokens
    if wanted and (pages := wanted // PAGE_TOKENS * tables) <= fitting:
        return pages
    if wanted and not shrunk:
        what = f"a KV cache of {wanted:,} tokens (--kv-cache-tokens)"
        raise device.lacks_room(what, (pages + 1) * page_bytes, room)
    if fitting < tables:
        raise device.lacks_room("the least KV cache", (tables + 1) * page_bytes, room)
    context = -(-capacity.sequence_tokens // PAGE_TOKENS)
    useful = capacity.rows * context  # every row full
    usual = max(context, device.cache_tokens // PAGE_TOKENS) if device.cache_tokens else useful
    return min(fitting, usual * tables)


def count_slots(
    layout: CacheLayout,
    settings: ShardSettings,
    device: Device,
    pages: int,
    free: int,
    shrunk: bool,
) -> int:
    """`free` is the host memory that the caches of all its groups may take."""
    if layout.recurrent or not (page_bytes := layout.whole_page_bytes):
        return 0
    if settings.swap_space is None:
        groups = max(1, settings.local_shards // settings.tp)
        spare = free // groups - (0 if device.volatile else pages * page_bytes)
        return min(max(0, min(device.swap_bytes, spare // 4)) // page_bytes, _MOST_SLOTS_BY_DEFAULT)
    slots = min(int(settings.swap_space * 2**30) // page_bytes, 2**30)
    slot_bytes = layout.page_bytes * settings.local_shards  # on this host, if they are alike
    if slots * slot_bytes <= free:
        return slots
    if shrunk:
        return free // slot_bytes
    raise StartError(
        f"this host needs {format_bytes(slots * slot_bytes)} for its part of "
        f"--swap-space {settings.swap_space:g}, and has {format_bytes(free)}"
    )
