"""Which of a group's ranks get a step, and when.

All get it at once, unless a pipeline's drafter is to draft for it. That is on the last stage, and
the first needs its drafts, so the earlier stages get the step afterwards, with the drafts in it.
"""

from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.group import Group
from shardline_router.scheduling.step import Step

Delivery = tuple[list[bytes], wire.ToShard]


class Relay:
    def __init__(self) -> None:
        self._held: dict[str, tuple[Step, wire.ToShard]] = {}  # by group

    def first(self, group: Group, step: Step, message: wire.ToShard) -> Delivery:
        if not (step.pipelined and step.awaits_drafts):
            return group.connections, message
        self._held[group.name] = step, message
        return group.last_stage, message

    def rest(self, group: Group) -> Delivery | None:
        """Once the step has taken in its drafts."""
        if group.name not in self._held:
            return None
        step, message = self._held.pop(group.name)
        message.step.ClearField("drafting")
        drafts = step.drafts.values()
        message.step.draft_token_ids[:] = [n for each in drafts for n in each.token_ids or ()]
        return group.connections[: -len(group.last_stage)], message

    def forget(self, group: str) -> None:
        self._held.pop(group, None)
