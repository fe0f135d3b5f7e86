"""What passes between a shard and the process that restarts it, if that is one of ours."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardline_protos import wire_pb2 as wire
from shardline_shard.holdings import Holdings


@dataclass(frozen=True)
class Heartbeat:
    """What a shard tells its supervisor, at least twice a second."""

    serving: bool
    loaded: bool
    busy: bool  # with a step
    steps: int  # that it has been sent
    timeout: float  # the router's --shard-timeout
    shrink_patience: float  # as the router gave it


@dataclass(frozen=True)
class Supervision:
    holdings: Holdings = field(default_factory=Holdings)  # at first, what its predecessor held
    lend: Callable[[wire.Holdings], None] = lambda _: None  # called whenever those change
    observe: Callable[[Heartbeat], None] = lambda _: None
    has_served: bool = False  # whether its group has
