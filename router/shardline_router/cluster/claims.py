"""What a shard that claims a rank is told: why it is refused, or whose files it may borrow."""

import re
from collections.abc import Iterable

from shardline_protos import PROTOCOL_VERSION
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.checks import MOST_RANKS
from shardline_router.cluster.group import Group, Member
from shardline_router.cluster.identity import other_model

REPORTS_TO_PROVE_LIFE = 3  # One or two may have been sent before the claimant appeared.
_MOST_NEIGHBOURS = 4


def shape_of(report: wire.Report) -> tuple[int, int]:
    """The ranks in a stage of its whole group, and the stages."""
    return report.tp, max(report.stages, 1)


def objection(report: wire.Report, group: Group | None, model: wire.Model) -> str | None:
    """`model` is what a new group would serve."""
    if report.protocol != PROTOCOL_VERSION:
        return f"the shard speaks protocol {report.protocol} and the router {PROTOCOL_VERSION}"
    tp, stages = shape_of(report)
    if not re.fullmatch(r"[\w.-]{1,253}", report.group) or not 0 <= report.rank < tp * stages:
        return f"there is no rank {report.rank} of {tp * stages} in a group {report.group!r:.100}"
    if tp * stages > MOST_RANKS:
        return f"a group has at most {MOST_RANKS:,} ranks, not {tp * stages:,} (--tp)"
    models = filter(None, (group.model, group.previous)) if group else [model]
    if all(differences := [other_model(each, report.model) for each in models]):
        return differences[0]
    if group is None or not group.members:
        return None
    if group.roster.stages != stages:
        flag = "--pipeline-parallel-size"
        return f"group {group.name} has {group.roster.stages} stages, not {stages} ({flag})"
    if group.roster.tp != tp:
        return f"group {group.name} has {group.size} ranks, not {tp * stages} (--tp)"
    holder = group.members.get(report.rank)
    if holder and holder.claimants.get(report.instance, 0) >= REPORTS_TO_PROVE_LIFE:
        return f"group {group.name} already has a live {holder}"
    return None


def neighbours(group: Group, machine: str, members: Iterable[Member]) -> list[wire.Holdings]:
    """Those of other groups lend only their weights."""
    found = []
    for member in sorted(members, key=lambda each: each.group is not group):
        if (held := member.report.holdings).machine == machine:
            lent = wire.Holdings(pid=held.pid, weights=held.weights, standby=held.standby)
            if member.group is group:
                lent.MergeFrom(wire.Holdings(memory=held.memory, adapters=held.adapters))
            found.append(lent)
    return found[:_MOST_NEIGHBOURS]
