"""The shards of one model replica, as the router knows them."""

from dataclasses import dataclass, field

from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire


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

    def mismatch(self, report: wire.Report) -> str:
        """Why it cannot work with the peers that have loaded, if it cannot."""
        for peer in self.group.members.values():
            if peer.report.weights and peer.report.weights != report.weights:
                return f"its weight files or --dtype differ from those that {peer} has loaded"
            if peer.report.weights and peer.report.padding != report.padding:
                ours, theirs = report.padding, peer.report.padding
                return f"it has {ours!r:.100} and {peer} has {theirs!r:.100}; GPU ranks must agree"
        return ""

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.report.pid} on {self.report.host!r})"


@dataclass(eq=False)
class Group:
    name: str
    tp: int
    epoch: wire.Epoch
    members: dict[int, Member] = field(default_factory=dict)
    state: api.GroupState.ValueType = api.GROUP_STATE_STARTING
    formed: bool = False  # whether its ranks have been told to start this epoch
    steps: int = 0
    broken_for: float = 0  # seconds for which a rank has been out of touch with its peers
    failed_epochs: int = 0  # that its ranks have given up since its last step
    empty_for: float = 0
    traceparent: str = ""  # of its recovery, during one

    @property
    def ready(self) -> bool:
        return self.state == api.GROUP_STATE_READY

    @property
    def loaded(self) -> bool:
        reports = [member.report for member in self.members.values()]
        return sum(r.HasField("capacity") and not r.leaving for r in reports) == self.tp

    @property
    def connections(self) -> list[bytes]:
        return [member.connection for member in self.members.values()]

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(next(iter(self.members.values())).report.weights)

    @property
    def current(self) -> list[Member]:
        """The members whose last report speaks of this epoch."""
        return [member for member in self.members.values() if member.epoch == self.epoch]

    @property
    def capacity(self) -> wire.Capacity:
        each = [member.report.capacity for member in self.members.values()]
        return wire.Capacity(
            pages=min(capacity.pages for capacity in each),
            rows=min(capacity.rows for capacity in each),
            step_tokens=min(capacity.step_tokens for capacity in each),
            sequence_tokens=min(capacity.sequence_tokens for capacity in each),
            draws=min(capacity.draws for capacity in each),
            windows=each[0].windows,
            recurrent=each[0].recurrent,
        )
