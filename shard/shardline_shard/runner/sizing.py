"""How many pages the KV cache has, how many recurrent states, and how many slots its swap space."""

from shardline_protos import PAGE_TOKENS, STATES_PER_SEQUENCE
from shardline_protos import wire_pb2 as wire
from shardline_shard import host
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError, format_bytes
from shardline_shard.runner.caches import CacheLayout, Counts
from shardline_shard.settings import ShardSettings

_MOST_SLOTS_BY_DEFAULT = 1 << 16  # The router keeps a key for each, which tiny pages do not repay.
_WORKING_BYTES = 128 << 20  # that a shard on CPU comes to take besides its weights and cache
_STEADY_SHARE = 0.99  # of free memory, which is likely to be there at the next start too


def fit_on_host(
    layout: CacheLayout,
    stages: list[CacheLayout],
    settings: ShardSettings,
    capacity: wire.Capacity,
    tokens: int,
    weight_bytes: int,
) -> int:
    """Refuses a cache of so many `tokens` that this host's shards could not all fill, once each
    has its weights. Returns how many recurrent states fit beside it.

    A host commits pages only as they are written, so else it would start, and be killed later.
    """
    groups = settings.local_shards / settings.ranks

    def needed(counts: Counts) -> int:
        whole = sum(stage.bytes(counts, whole=True) for stage in stages)
        return max(layout.bytes(counts), int(whole * groups))

    room = max(0, host.free_memory() - settings.local_shards * (weight_bytes + _WORKING_BYTES))
    swap = int((settings.swap_space or 0) * 2**30 * groups)
    room -= swap if swap <= room else 0  # One that cannot fit at all is refused under its own name.
    states = _states_within(room, needed(Counts(0, 1)), capacity) if layout.recurrent else 0
    tables = max(len(layout.windows), 1)
    if (size := needed(Counts(tokens // PAGE_TOKENS * tables + 1, states))) <= room:
        return states
    fitting = (room - needed(Counts(1, states))) // max(needed(Counts(tables)), 1)
    raise StartError(
        f"this host needs {format_bytes(size)} for a KV cache of {tokens:,} tokens "
        f"(--kv-cache-tokens), and has {format_bytes(room)} beside the weights"
        f"{' and --swap-space' if swap else ''}; {_most_that_fit(fitting)}"
    )


def count_states(layout: CacheLayout, device: Device, capacity: wire.Capacity, room: int) -> int:
    if not layout.recurrent:
        return 0
    state_bytes = layout.bytes(Counts(0, 1))
    if (least := STATES_PER_SEQUENCE * state_bytes) > room:
        raise device.lacks_room("one sequence's recurrent states", least, room)
    return _states_within(room, state_bytes, capacity)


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
        lack = device.lacks_room(what, (pages + 1) * page_bytes, room)
        raise StartError(f"{lack}; {_most_that_fit(fitting // tables)}")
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
    resident: Counts,
    free: int,
    shrunk: bool,
) -> Counts:
    """`free` is the host memory that the caches of all its groups may take."""
    if settings.swap_space is None:
        groups = max(1, settings.local_shards // settings.ranks)
        spare = free // groups - (0 if device.volatile else layout.bytes(resident, whole=True))
        room, most = max(0, min(device.swap_bytes, spare // 4)), _MOST_SLOTS_BY_DEFAULT
    else:
        room, most = int(settings.swap_space * 2**30), 2**30
    # States are copied only to outlive a GPU's shard, and have at most half of the room.
    state_bytes, page_bytes = (layout.bytes(one, whole=True) for one in (Counts(0, 1), Counts(1)))
    states = (
        min(room // 2 // state_bytes, resident.states) if state_bytes and device.volatile else 0
    )
    slots = Counts(
        min((room - states * state_bytes) // page_bytes, most) if page_bytes else 0, states
    )
    needed = layout.bytes(slots) * settings.local_shards  # on this host, if they are alike
    if settings.swap_space is None or needed <= free:
        return slots
    if shrunk:
        return Counts(*(count * free // needed for count in slots))
    raise StartError(
        f"this host needs {format_bytes(needed)} for its part of "
        f"--swap-space {settings.swap_space:g}, and has {format_bytes(free)}"
    )


def _states_within(room: int, state_bytes: int, capacity: wire.Capacity) -> int:
    """They take at most half of the cache's room."""
    fitting = room // 2 // max(state_bytes, 1)
    return max(min(STATES_PER_SEQUENCE * capacity.rows, fitting), STATES_PER_SEQUENCE)


def _most_that_fit(pages: int) -> str:
    """`pages` are those of one page table."""
    tokens = int(pages * _STEADY_SHARE) * PAGE_TOKENS
    return f"the most that fits is --kv-cache-tokens {tokens}" if tokens > 0 else "no size fits"
