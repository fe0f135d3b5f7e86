"""Decides who is in each group and when its epoch ends. Events go in and decisions come out."""

import logging
import secrets
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from shardline_protos import (
    HEARTBEAT_SECONDS,
    LOADING_PATIENCE,
    rank_among,
    silence_limit,
)
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.checks import impossible_report
from shardline_router.cluster.claims import REPORTS_TO_PROVE_LIFE, neighbours, objection, shape_of
from shardline_router.cluster.group import Group, Member
from shardline_router.cluster.identity import files_of, other_weights, weights_of
from shardline_router.cluster.roster import Lineup, Roster
from shardline_router.scheduling.cache import longest_sequence

log = logging.getLogger(__name__)

_GONE = "disconnected"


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
    kept_pages: bool = False
    kept_swap: bool = False
    checkpoint: str = ""  # a digest of its weight files


@dataclass(frozen=True)
class Closed:
    """The group's steps in flight are lost."""

    group: str
    crashed: bool
    rank: int  # whose loss or return is the cause
    cause: str


class Membership:
    def __init__(self, welcome: wire.Welcome, forget_after: float, shrink_after: float) -> None:
        self.groups: dict[str, Group] = {}
        self.decisions: deque[Send | Opened | Closed] = deque()  # for the caller to drain
        self.keep_leavers = False  # set while draining: no replacement is on its way
        self.model = wire.Model()  # for groups that are yet to come
        self.model.CopyFrom(welcome.model)
        self._welcome = welcome
        self._forget_after, self._shrink_after = forget_after, shrink_after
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
        if reason := self._refusal(member, report):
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
        else:
            if report.has_served and group.state == api.GROUP_STATE_STARTING and not group.active:
                self._resume(group, report)
            self._advance(group)

    def lose(self, connection: bytes, cause: str = _GONE) -> None:
        if member := self._members.get(connection):
            self._remove(member, cause)
            if (
                member.successor
                and member.claimants[member.successor[1].instance] < REPORTS_TO_PROVE_LIFE
            ):
                self.hear(member.successor[0], wire.Epoch(), member.successor[1])

    def heartbeat(self, busy: Container[str] = ()) -> None:
        """`busy` has the groups with a step in flight."""
        timeout = self._welcome.shard_timeout
        for member in list(self._members.values()):
            member.silence += HEARTBEAT_SECONDS
            if member.silence > timeout * (LOADING_PATIENCE if member.loading else 1):
                self._remove_silent(member)
        for group in list(self.groups.values()):
            waited = group.unanswered_for + HEARTBEAT_SECONDS
            group.unanswered_for = waited if group.name in busy else 0
            for member in group.held_up_by(silence_limit(timeout)):
                self._remove_silent(member)
            group.roster.heartbeat(group.members, group.loaded)
            self._advance(group)
            self._check_peers(group)
            self._ping(group)
            group.empty_for = 0 if group.members else group.empty_for + HEARTBEAT_SECONDS
            if group.empty_for > self._forget_after:
                self._forget(group)

    def ask(self, group: Group) -> None:
        """Tells its shards at once of a change to its `slots` or `standby`."""
        self._ping(group)

    def switch(self, group: Group, model: wire.Model) -> None:
        """Has a ready group load other weights. If it cannot, it goes back to those that it has."""
        self._end_epoch(group.active[0], "is to load other weights", crashed=False)
        group.model, group.previous, group.reload_error = model, group.model, ""
        self._advance(group)

    @staticmethod
    def _refusal(member: Member, report: wire.Report) -> str:
        group, newly_loaded = member.group, report.weights != member.report.weights
        if reason := impossible_report(report, member.report, group.model):
            return reason
        reason = other_weights(group.model, report)
        if group.previous:  # Its ranks change weights in their own time.
            return other_weights(group.previous, report) and reason
        return reason or (member.mismatch(report) if newly_loaded else "")

    def _resume(self, group: Group, report: wire.Report) -> None:
        """Takes over from the router that this shard served under."""
        self._pin(group, report)
        sizes = [each.partition.size for each in group.loaded.values()]
        group.roster.resume(group.loaded, already_shrunk=set(sizes) == {len(sizes)})

    @staticmethod
    def _pin(group: Group, report: wire.Report) -> None:
        if not group.model.files:
            group.model.files.extend(files_of(report))

    def _advance(self, group: Group) -> None:
        """Takes the group's next step towards serving with all the ranks that it can have."""
        lineup = group.roster.lineup(group.loaded)
        if group.ready and len(lineup) > len(group.active) and not self.keep_leavers:
            back = next(group.members[rank] for rank in lineup if rank not in group.lineup)
            log.info("group %s: %s is back; growing to %d ranks", group.name, back, len(lineup))
            self._end_epoch(back, "is back", crashed=False)
        if not group.active:
            if lineup:
                self._form(group, lineup)
        elif unable := next((m for m in group.current if m.report.cannot_resize), None):
            if group.previous and not group.reload_error:
                cause = f"cannot load them: {unable.report.cannot_resize:.1000}"
                self._end_epoch(unable, cause, crashed=False)
                self._advance(group)
                return
            group.resize_error = f"{unable.report.cannot_resize:.1000}"
            log.error(
                "group %s cannot go on with %d of its %d ranks: %r",
                *(group.name, len(group.active), group.size, group.resize_error),
            )
            group.roster.bar(group.lineup)
            self._end_epoch(unable, "cannot resize", crashed=False)
        elif not group.ready and self._all_connected(group):
            self._open(group)

    def _form(self, group: Group, lineup: Lineup) -> None:
        """Starts the epoch. Its shards are given ranks in the order of those that they claimed."""
        group.active = [group.members[rank] for rank in lineup]
        self._ping(group)
        model = group.model if group.previous else None
        for index, member in enumerate(group.active):
            rank = rank_among(index, len(lineup), group.roster.stages)
            self._send(
                member, form=wire.Form(traceparent=group.traceparent, rank=rank, model=model)
            )

    def _open(self, group: Group) -> None:
        if other_weights(group.model, group.active[0].report):
            return  # Another group has got in first. This one is refused as it next reports.
        self._pin(group, group.active[0].report)
        group.state, group.traceparent, group.previous = api.GROUP_STATE_READY, "", None
        group.roster.serve(group.lineup)
        if len(group.active) == len(group.loaded):
            group.resize_error = ""
        log.info("group %s is ready, in epoch %d", group.name, group.epoch.number)
        if group.degraded:
            log.warning(
                "group %s is degraded: it serves with %d of its %d ranks, without rank %s",
                *(
                    group.name,
                    len(group.active),
                    group.size,
                    ", ".join(map(str, group.roster.absent)),
                ),
            )
        if (room := longest_sequence(group.capacity)) < group.model.max_model_len:
            log.info("its KV cache limits a sequence to %d tokens (--kv-cache-tokens)", room)
        digest = weights_of(group.model).digest
        self.decisions.append(
            Opened(group.name, group.capacity, group.weights, *group.kept, digest)
        )

    def _claim(self, connection: bytes, report: wire.Report) -> Member | None:
        if report.leaving or report.exit_reason:
            self._shut_down(connection)
            return None
        if reason := objection(report, self.groups.get(report.group), self.model):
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
        roster = Roster(*shape_of(report), self._shrink_after)
        if group is None:
            epoch = wire.Epoch(router=self._router, number=self._last_forgotten_epoch + 1)
            group = self.groups[report.group] = Group(report.group, roster, epoch, self.model)
        elif not group.members and (group.roster.tp, group.roster.stages) != shape_of(report):
            group.roster = roster
        member = Member(connection, group, report.rank, wire.Report())
        self._members[connection] = group.members[report.rank] = member
        log.debug("group %s: rank %d joined", group.name, member.rank)
        lineup = group.roster.expected(group.members)
        welcome = wire.Welcome(
            rank=rank_among(lineup.index(member.rank), len(lineup), roster.stages),
            neighbours=neighbours(group, report.holdings.machine, self._members.values()),
        )
        welcome.MergeFrom(self._welcome)
        welcome.model.CopyFrom(group.model)
        self._send(member, welcome=welcome)
        return member

    @staticmethod
    def _all_connected(group: Group) -> bool:
        return sum(bool(member.report.all_reduce) for member in group.current) == len(group.active)

    def _check_peers(self, group: Group) -> None:
        """Ends an epoch that a rank has given up, unless a death turns up first to explain it."""
        witness = next((member for member in group.current if member.report.broken), None)
        group.broken_for = group.broken_for + HEARTBEAT_SECONDS if witness else 0
        if witness and group.broken_for > HEARTBEAT_SECONDS * 2 ** min(group.failed_epochs, 4):
            cause = f"lost touch with its peers: {witness.report.broken!r:.500}"
            log.warning("group %s: %s %s", group.name, witness, cause)
            group.failed_epochs += 1
            self._end_epoch(witness, cause, crashed=True)

    def _remove_silent(self, member: Member) -> None:
        self._remove(member, f"has been silent for {member.silence:g} s", unresponsive=True)

    def _remove(
        self, member: Member, cause: str, crashed: bool = True, unresponsive: bool = False
    ) -> None:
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
        if group.state != api.GROUP_STATE_STARTING:
            group.roster.lose(member.rank, cause, member.report.pid, unresponsive)
        if member in group.active:
            self._end_epoch(member, cause, crashed)

    def _end_epoch(self, member: Member, cause: str, crashed: bool) -> None:
        group = member.group
        if group.ready:
            group.state = api.GROUP_STATE_RECOVERING
            self.decisions.append(Closed(group.name, crashed, member.rank, cause))
        elif group.previous and not group.reload_error:
            group.model, group.previous = group.previous, group.model
            group.reload_error = f"{member} {cause}"
        elif crashed and not group.resize_error and any(map(group.roster.gave_up_on, group.lineup)):
            group.roster.bar(group.lineup)  # A rank that cannot rejoin must not keep stopping it.
        group.epoch = wire.Epoch(router=self._router, number=group.epoch.number + 1)
        group.active, group.unanswered_for = [], 0
        self._ping(group)  # This is what frees the survivors from a collective.

    def _forget(self, group: Group) -> None:
        # If its name comes back, its epochs must not.
        self._last_forgotten_epoch = max(self._last_forgotten_epoch, group.epoch.number)
        del self.groups[group.name]

    def _ping(self, group: Group) -> None:
        sharers = Counter(member.report.cpu_pool for member in self._members.values())
        for member in group.members.values():
            sharing = sharers[member.report.cpu_pool]
            ping = wire.Ping(cpu_sharers=sharing, slots=group.slots, standby=group.standby)
            self._send(member, ping=ping)

    def _send(self, member: Member, **body: Any) -> None:
        self.decisions.append(
            Send(member.connection, wire.ToShard(epoch=member.group.epoch, **body))
        )

    def _shut_down(self, connection: bytes, reason: str = "") -> None:
        shutdown = wire.ToShard(shutdown=wire.Shutdown(reason=reason))
        self.decisions.append(Send(connection, shutdown))
