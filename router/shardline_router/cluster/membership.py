"""Decides who is in each group and when its epoch ends. Events go in and decisions come out."""

import logging
import re
import secrets
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from shardline_protos import HEARTBEAT_SECONDS, LOADING_PATIENCE, PROTOCOL_VERSION
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.group import Group, Member
from shardline_router.scheduling.cache import longest_sequence

log = logging.getLogger(__name__)

_GONE = "disconnected"
_REPORTS_TO_PROVE_LIFE = 3  # One or two may have been sent before the claimant appeared.


@dataclass(frozen=True)
class Send:
    connection: bytes
    message: wire.ToShard


@dataclass(frozen=True)
class Opened:
    """The group can run steps."""

    group: str
    capacity: wire.Capacity
    weights: tuple[str, ...]


@dataclass(frozen=True)
class Closed:
    """The group's cache and its steps in flight are lost."""

    group: str
    crashed: bool
    rank: int  # that it was lost through
    cause: str


class Membership:
    def __init__(self, welcome: wire.Welcome, forget_after: float) -> None:
        self.groups: dict[str, Group] = {}
        self.decisions: deque[Send | Opened | Closed] = deque()  # for the caller to drain
        self.keep_leavers = False  # set while draining: no replacement is on its way
        self._welcome = welcome
        self._forget_after = forget_after
        self._members: dict[bytes, Member] = {}
        self._router = secrets.randbits(64)
        self._last_forgotten_epoch = 0

    def member(self, connection: bytes, epoch: wire.Epoch) -> Member | None:
        """Who sent a message, or None if it comes from a stranger or an old epoch."""
        member = self._members.get(connection)
        return member if member and member.group.epoch == epoch else None

    def hear(self, connection: bytes, epoch: wire.Epoch, report: wire.Report) -> None:
        member = self._members.get(connection) or self._claim(connection, report)
        if member is None:
            return
        if report.weights != member.report.weights and (reason := member.mismatch(report)):
            self._remove(member, f"is refused: {reason}")
            self._shut_down(connection, reason)
            return
        member.report, member.epoch, member.silence = report, epoch, 0
        for claimant in member.claimants:
            member.claimants[claimant] += 1
        group = member.group
        if report.exit_reason:
            self._remove(member, f"failed: {report.exit_reason!r:.500}")
        elif report.leaving and not (self.keep_leavers and group.ready):
            self._remove(member, "left", crashed=False)
            self._shut_down(connection)
        elif not group.formed and group.loaded:
            self._form(group)
        elif group.formed and not group.ready and self._all_connected(group):
            group.state, group.traceparent = api.GROUP_STATE_READY, ""
            log.info("group %s is ready, in epoch %d", group.name, group.epoch.number)
            if (room := longest_sequence(group.capacity)) < self._welcome.model.max_model_len:
                log.info("its KV cache limits a sequence to %d tokens (--kv-cache-tokens)", room)
            self.decisions.append(Opened(group.name, group.capacity, group.weights))

    def lose(self, connection: bytes, cause: str = _GONE) -> None:
        if member := self._members.get(connection):
            self._remove(member, cause)
            if (
                member.successor
                and member.claimants[member.successor[1].instance] < _REPORTS_TO_PROVE_LIFE
            ):
                self.hear(member.successor[0], wire.Epoch(), member.successor[1])

    def heartbeat(self) -> None:
        for member in list(self._members.values()):
            member.silence += HEARTBEAT_SECONDS
            patience = 1 if member.report.HasField("capacity") else LOADING_PATIENCE
            if member.silence > self._welcome.shard_timeout * patience:
                self._remove(member, f"has been silent for {member.silence:.0f} s")
        for group in list(self.groups.values()):
            self._check_peers(group)
            self._ping(group)
            group.empty_for = 0 if group.members else group.empty_for + HEARTBEAT_SECONDS
            if group.empty_for > self._forget_after:
                self._forget(group)

    def _form(self, group: Group) -> None:
        """Starts the epoch. Its shards are given ranks in the order of those that they claimed."""
        group.formed = True
        self._ping(group)
        for index, (_, member) in enumerate(sorted(group.members.items())):
            rank = wire.Rank(index=index, size=len(group.members))
            self._send(member, form=wire.Form(traceparent=group.traceparent, rank=rank))

    def _claim(self, connection: bytes, report: wire.Report) -> Member | None:
        if report.leaving or report.exit_reason:
            self._shut_down(connection)
            return None
        if reason := self._objection(report):
            log.warning("refused pid %d on %.100r: %s", report.pid, report.host, reason)
            self._shut_down(connection, reason)
            return None

        group = self.groups.get(report.group)
        if group and (holder := group.members.get(report.rank)):
            if holder.report.instance != report.instance:
                # The holder may be dead and not yet missed, which a ping will show.
                holder.claimants.setdefault(report.instance, 0)
                holder.successor = connection, report
                self._ping(group)
                return None
            if report.number < holder.report.number:
                return None
            self._remove(holder, "reconnected", crashed=False)
        if group is None:
            epoch = wire.Epoch(router=self._router, number=self._last_forgotten_epoch + 1)
            group = self.groups[report.group] = Group(report.group, report.tp, epoch)
        group.tp = report.tp
        member = Member(connection, group, report.rank, wire.Report())
        self._members[connection] = group.members[report.rank] = member
        log.debug("group %s: rank %d joined", group.name, member.rank)
        welcome = wire.Welcome(rank=wire.Rank(index=report.rank, size=report.tp))
        welcome.MergeFrom(self._welcome)
        self._send(member, welcome=welcome)
        return member

    def _objection(self, report: wire.Report) -> str | None:
        ours, theirs = self._welcome.model, report.model
        if report.protocol != PROTOCOL_VERSION:
            return f"the shard speaks protocol {report.protocol} and the router {PROTOCOL_VERSION}"
        if not re.fullmatch(r"[\w.-]{1,253}", report.group) or not 0 <= report.rank < report.tp:
            return f"there is no rank {report.rank} of {report.tp} in a group {report.group!r:.100}"
        if theirs.source and theirs.source != ours.source:
            return f"the shard holds {theirs.source!r:.300} and the router serves {ours.source!r}"
        if theirs.source and theirs.revision != ours.revision:
            return (
                f"the shard holds revision {theirs.revision!r:.100} "
                f"and the router serves {ours.revision!r}"
            )
        if theirs.source and _adapters(theirs) != _adapters(ours):
            return (
                f"the shard holds the adapters {_adapters(theirs)!r:.1000} "
                f"and the router serves {_adapters(ours)!r:.1000} (--lora)"
            )
        group = self.groups.get(report.group)
        if group is None or not group.members:
            return None
        if group.tp != report.tp:
            return f"group {group.name} has {group.tp} ranks, not {report.tp} (--tp)"
        holder = group.members.get(report.rank)
        if holder and holder.claimants.get(report.instance, 0) >= _REPORTS_TO_PROVE_LIFE:
            return f"group {group.name} already has a live {holder}"
        return None

    @staticmethod
    def _all_connected(group: Group) -> bool:
        return sum(bool(member.report.all_reduce) for member in group.current) == group.tp

    def _check_peers(self, group: Group) -> None:
        """Ends an epoch that a rank has given up, unless a death turns up first to explain it."""
        witness = next((member for member in group.current if member.report.broken), None)
        group.broken_for = group.broken_for + HEARTBEAT_SECONDS if witness else 0
        if witness and group.broken_for > HEARTBEAT_SECONDS * 2 ** min(group.failed_epochs, 4):
            cause = f"lost touch with its peers: {witness.report.broken!r:.500}"
            log.warning("group %s: %s %s", group.name, witness, cause)
            group.failed_epochs += 1
            self._end_epoch(witness, cause, crashed=True)

    def _remove(self, member: Member, cause: str, crashed: bool = True) -> None:
        group = member.group
        del self._members[member.connection], group.members[member.rank]
        level = logging.WARNING if crashed else logging.INFO
        # A shard that cannot start tells its own operator why. A ping may miss it before we read
        # why it exits.
        if group.state == api.GROUP_STATE_STARTING and (
            member.report.exit_reason or cause == _GONE
        ):
            level = logging.DEBUG if member.report.exit_reason else logging.INFO
        log.log(level, "group %s: %s %s", group.name, member, cause)
        if group.formed:
            self._end_epoch(member, cause, crashed)

    def _end_epoch(self, member: Member, cause: str, crashed: bool) -> None:
        group = member.group
        if group.ready:
            group.state = api.GROUP_STATE_RECOVERING
            self.decisions.append(Closed(group.name, crashed, member.rank, cause))
        group.epoch = wire.Epoch(router=self._router, number=group.epoch.number + 1)
        group.formed = False
        self._ping(group)  # This is what frees the survivors from a collective.

    def _forget(self, group: Group) -> None:
        # If its name comes back, its epochs must not.
        self._last_forgotten_epoch = max(self._last_forgotten_epoch, group.epoch.number)
        del self.groups[group.name]

    def _ping(self, group: Group) -> None:
        sharers = Counter(member.report.cpu_pool for member in self._members.values())
        for member in group.members.values():
            self._send(member, ping=wire.Ping(cpu_sharers=sharers[member.report.cpu_pool]))

    def _send(self, member: Member, **body: Any) -> None:
        self.decisions.append(
            Send(member.connection, wire.ToShard(epoch=member.group.epoch, **body))
        )

    def _shut_down(self, connection: bytes, reason: str = "") -> None:
        shutdown = wire.ToShard(shutdown=wire.Shutdown(reason=reason))
        self.decisions.append(Send(connection, shutdown))


def _adapters(model: wire.Model) -> list[str]:
    """In order, since admissions go by their numbers."""
    return [f"{each.name}={each.source}@{each.revision}" for each in model.adapters]
