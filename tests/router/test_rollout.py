"""A reload's turns, over groups that do at once what they are told."""

import asyncio
from types import SimpleNamespace

from shardline_protos import wire_pb2 as wire
from shardline_router.updates.rollout import Rollout


def test_a_group_that_is_scaled_away_on_its_turn_does_not_fail_the_reload():
    old, new = wire.Model(source="old"), wire.Model(source="new")
    groups = {
        name: SimpleNamespace(
            name=name,
            model=old,
            ready=True,
            standby=None,
            reload_error="",
            members={0: SimpleNamespace(report=wire.Report())},
        )
        for name in ("leaving", "staying")
    }

    def ask(group):
        fetched = wire.Fetched(ticket=group.standby.ticket, done=True, files=[{"digest": "new"}])
        group.members[0].report.standby.CopyFrom(fetched)

    def has_drained(name):
        if name == "leaving":
            groups[name].ready, groups[name].members = False, {}
        return name == "staying"

    def switch(group, model):
        group.model = model

    membership = SimpleNamespace(model=old, groups=groups, ask=ask, switch=switch)
    dispatcher = SimpleNamespace(
        has_drained=has_drained, is_needed=lambda _: False, set_reloading=lambda _: None
    )
    engine = SimpleNamespace(membership=membership, dispatcher=dispatcher, act=lambda: None)
    asyncio.run(Rollout(engine, new, patience=1).run())
    assert membership.model is groups["leaving"].model is groups["staying"].model is new
