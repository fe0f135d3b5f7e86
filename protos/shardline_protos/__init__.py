"""The public API and the router-shard wire. `make protos` generates the `*_pb2*` modules."""

from shardline_protos.wire_pb2 import Capacity, Phase, Rank

PROTOCOL_VERSION = 8
"""Raised with any change to wire.proto, or to the constants here, that old shards would misread."""

PAGE_TOKENS = 16
"""Tokens in one page of the KV cache."""

MAX_LOGPROBS = 20
"""The most alternatives that a token is scored with."""

STEPS_IN_FLIGHT = 2
"""The most steps that a group has been sent and has not answered, if it has one stage."""

STATES_PER_SEQUENCE = 3
"""With recurrent layers: the state that it works on, its last snapshot, and room for the next."""

LOADING_PATIENCE = 5
"""How many time-outs a loading shard may be silent for. A slow disk can hold its GIL."""

LOADING_PHASES = (
    Phase.PHASE_PROBING,
    Phase.PHASE_DOWNLOADING,
    Phase.PHASE_LOADING,
    Phase.PHASE_WARMING_UP,
)
"""A shard goes through them as it starts, and again whenever its group changes size."""

HEARTBEAT_SECONDS = 0.5
"""How often the router pings and a shard reports.

Time-outs between them are counted in heartbeats, not read from a clock. A pause of the whole
machine stops the count too, so it is not taken for a death.
"""


def phase_name(phase: Phase.ValueType) -> str:
    name = Phase.Name(phase) if phase in Phase.values() else "unknown"
    return name.removeprefix("PHASE_").replace("_", " ").lower()


def silence_limit(shard_timeout: float) -> float:
    """Seconds without a heartbeat after which a shard that its group waits for counts as frozen."""
    return max(shard_timeout / 3, 3 * HEARTBEAT_SECONDS)


def steps_in_flight(capacity: Capacity) -> int:
    """One for each stage to compute, and one more on its way."""
    return max(capacity.stages + 1, STEPS_IN_FLIGHT)


def rank_among(index: int, size: int, stages: int) -> Rank:
    """A group that has shrunk keeps as many of its stages as can have equally many ranks."""
    stages = max(count for count in range(1, max(stages, 1) + 1) if size % count == 0)
    return Rank(index=index, size=size, stages=stages if stages > 1 else 0)


def stage_of(rank: Rank) -> tuple[int, Rank]:
    """Its pipeline stage, and its tensor-parallel rank in that."""
    size = max(rank.size // max(rank.stages, 1), 1)
    return rank.index // size, Rank(index=rank.index % size, size=size)


def cache_tokens(capacity: Capacity) -> int:
    """How many tokens the KV cache holds while no window has freed any."""
    return capacity.pages // max(len(capacity.windows), 1) * PAGE_TOKENS


def swap_tokens(capacity: Capacity) -> int:
    return cache_tokens(Capacity(pages=capacity.slots, windows=capacity.windows))
