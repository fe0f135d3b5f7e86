"""The shards of one model replica, as the router knows them."""

from dataclasses import dataclass, field

from shardline_protos import HEARTBEAT_SECONDS, LOADING_PHASES, stage_of
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.roster import Lineup, Roster


@dataclass(eq=False)
class Member:
    connection: bytes
    group: "Group"
    rank: int  # that it has claimed, which is its name
    report: wire.Report
    epoch: wire.Epoch = field(default_factory=wire.Epoch)  # the one that its report speaks of
    silence: float = 0  # seconds since that report
    claimants: dict[int, int] = field(default_factory=dict)  # reports since each claimed its rank
    successor: tuple[bytes, wire.Report] | None = None  # the last such claim

    @property
    def loading(self) -> bool:
        return not self.report.HasField("capacity") or self.report.phase in LOADING_PHASES

    def mismatch(self, report: wire.Report) -> str:
        """Why it cannot work with the peers that have loaded, if it cannot."""
        for peer in self.group.members.values():
            if peer.report.weights and peer.report.weights != report.weights:
                flags = "--dtype, --quantization, --activation-dtype or --kv-cache-dtype"
                return f"its weight files, or its {flags}, differ from those of {peer}"
            if peer.report.weights and peer.report.padding != report.padding:
                ours, theirs = report.padding, peer.report.padding
                return f"it has {ours!r:.100} and {peer} has {theirs!r:.100}; GPU ranks must agree"
        return ""

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.report.pid} on {self.report.host!r})"


@dataclass(eq=False)
class Group:
    name: str
    roster: Roster
    epoch: wire.Epoch
    model: wire.Model  # Groups with the same weights share the one object.
    members: dict[int, Member] = field(default_factory=dict)
    active: list[Member] = field(default_factory=list)  # that were told to start this epoch
    state: api.GroupState.ValueType = api.GROUP_STATE_STARTING
    steps: int = 0
    computed_in: int = 0  # the last epoch in which a step returned
    unanswered_for: float = 0  # seconds for which a step has been in flight and none has returned
    broken_for: float = 0  # seconds for which a rank has been out of touch with its peers
    failed_epochs: int = 0  # that its ranks have given up since its last step
    empty_for: float = 0
    resize_error: str = ""
    traceparent: str = ""  # of its recovery, during one
    slots: list[wire.Wanted] = field(default_factory=list)  # as in a Ping, like the next
    standby: wire.Wanted | None = None
    # From a change of its weights until it is ready again: what some of its ranks may still hold.
    previous: wire.Model | None = None
    reload_error: str = ""  # why it went back to those

    @property
    def size(self) -> int:
        """In ranks, when it is whole."""
        return self.roster.size

    @property
    def ready(self) -> bool:
        return self.state == api.GROUP_STATE_READY

    @property
    def degraded(self) -> bool:
        return self.ready and len(self.active) < self.size

    @property
    def lineup(self) -> Lineup:
        return tuple(member.rank for member in self.active)

    @property
    def loaded(self) -> dict[int, wire.Report]:
        reports = {rank: member.report for rank, member in self.members.items()}
        return {n: r for n, r in reports.items() if r.HasField("capacity") and not r.leaving}

    @property
    def connections(self) -> list[bytes]:
        return [member.connection for member in self.active]

    @property
    def last_stage(self) -> list[bytes]:
        """The connections of the ranks that sample."""
        return self.connections[-stage_of(self.active[0].report.partition)[1].size :]

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(self.active[0].report.weights)

    @property
    def current(self) -> list[Member]:
        """The active members whose last report speaks of this epoch."""
        return [member for member in self.active if member.epoch == self.epoch]

    @property
    def capacity(self) -> wire.Capacity:
        each = [member.report.capacity for member in self.active]
        return wire.Capacity(
            pages=min(capacity.pages for capacity in each),
            rows=min(capacity.rows for capacity in each),
            step_tokens=min(capacity.step_tokens for capacity in each),
            sequence_tokens=min(capacity.sequence_tokens for capacity in each),
            draws=min(capacity.draws for capacity in each),
            windows=each[0].windows,
            short_tokens=each[0].short_tokens,
            states=min(capacity.states for capacity in each),
            state_slots=min(capacity.state_slots for capacity in each),
            slots=min(capacity.slots for capacity in each),
            volatile=each[0].volatile,
            stages=each[0].stages,
        )

    @property
    def kept(self) -> tuple[bool, bool]:
        """Whether all ranks have the pages, and the swap space, that its last result left."""
        each = [member.report.kept for member in self.active]
        pages, swap = min(kept.pages for kept in each), min(kept.swap for kept in each)
        return 0 < self.computed_in <= pages, 0 < self.computed_in <= swap

    def step_returned(self) -> None:
        self.steps += 1
        self.computed_in = self.epoch.number
        self.failed_epochs, self.unanswered_for = 0, 0

    def held_up_by(self, silence: float) -> list[Member]:
        """The ranks that have been silent for so long, if all the others are waiting for them.

        A step that still moves shows that its ranks are alive, however late their heartbeats are.
        """
        silent = [member for member in self.active if member.silence >= silence]
        stuck = all(member in silent or member.report.blocked for member in self.active)
        return silent if stuck and self.unanswered_for >= silence - HEARTBEAT_SECONDS else []
