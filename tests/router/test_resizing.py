"""When membership shrinks and grows a group, whose cache it trusts, and whom it calls frozen."""

import pytest

from shardline_protos import HEARTBEAT_SECONDS
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.membership import Closed
from tests.rig.simulation import capacity
from tests.rig.world import World

SHRINK_AFTER = 5
PATIENCE = int(SHRINK_AFTER / HEARTBEAT_SECONDS)  # in heartbeats


def trio(shrink_after=SHRINK_AFTER, **fields):
    """Its shards' connections are b"1" to b"3"."""
    world = World(shrink_after, timeout=6)
    for rank in range(3):
        world.start(rank, tp=3, **fields)
    world.heartbeat(2)
    return world


def serving(world):
    group = world.membership.groups["g"]
    return group.lineup if group.ready else None


def shrunk():
    world = trio()
    del world.shards[b"2"]
    world.heartbeat(PATIENCE + 2)
    return world


def test_a_group_shrinks_once_a_rank_has_been_gone_for_long_enough_and_no_sooner():
    world = trio()
    del world.shards[b"2"]
    world.heartbeat(PATIENCE)
    assert serving(world) is None
    world.heartbeat(2)
    assert serving(world) == (0, 2)
    assert world.ranks[b"3"] == wire.Rank(index=1, size=2)


def test_a_group_that_must_not_shrink_or_has_never_served_waits():
    forbidden, new = trio(shrink_after=0), World(SHRINK_AFTER)
    del forbidden.shards[b"2"]
    new.start(0)
    for world in (forbidden, new):
        world.heartbeat(9 * PATIENCE)
        assert serving(world) is None


def test_a_replacement_that_is_loading_gets_twice_as_long():
    world = trio()
    del world.shards[b"2"]
    world.heartbeat()
    world.start(1, tp=3, capacity=None)
    world.heartbeat(2 * PATIENCE - 1)
    assert serving(world) is None
    world.heartbeat(2)
    assert serving(world) == (0, 2)


def test_the_first_rank_back_of_a_group_that_lost_them_all_waits_for_the_others():
    world = trio()
    world.shards.clear()
    world.heartbeat(3 * PATIENCE)
    first = world.start(0, tp=3)
    world.heartbeat(PATIENCE - 1)
    assert (serving(world), world.welcomes[first].rank.size) == (None, 3)


def test_a_rank_that_returns_disturbs_nothing_until_it_has_loaded():
    world = shrunk()
    events = len(world.events)
    dud = world.start(1, tp=3, capacity=None)
    world.heartbeat(3)
    del world.shards[dud]
    world.heartbeat(3)
    assert (serving(world), len(world.events)) == ((0, 2), events)

    back = world.start(1, tp=3)
    world.heartbeat(2)
    assert world.welcomes[back].rank == wire.Rank(index=1, size=3)
    assert (serving(world), world.events[events]) == ((0, 1, 2), Closed("g", False, 1, "is back"))
    assert not world.membership.groups["g"].roster.absent


def test_a_shrunken_group_replaces_a_rank_at_its_present_size_and_at_once():
    world = shrunk()
    del world.shards[b"3"]
    world.heartbeat()
    heir = world.start(2, tp=3)
    world.heartbeat(2)
    assert (serving(world), world.welcomes[heir].rank) == ((0, 2), wire.Rank(index=1, size=2))


def test_a_rank_that_dies_as_it_rejoins_is_kept_out_for_a_while():
    world = shrunk()
    world.report(doomed := world.start(1, tp=3))
    del world.shards[doomed]
    world.heartbeat(2)
    world.start(1, tp=3)
    world.heartbeat(PATIENCE - 2)
    assert serving(world) == (0, 2)
    world.heartbeat(4)
    assert serving(world) == (0, 1, 2)


def test_survivors_that_lack_room_say_so_and_the_group_waits_for_its_rank(caplog):
    world = trio()
    del world.shards[b"2"]
    world.shards[b"1"].cannot_resize = "3 GiB short"
    world.heartbeat(PATIENCE + 4)
    group = world.membership.groups["g"]
    assert (serving(world), group.resize_error) == (None, "3 GiB short")
    assert caplog.text.count("cannot go on with 2 of its 3 ranks: '3 GiB short'") == 1

    world.shards[b"1"].cannot_resize = ""
    world.report(unlucky := world.start(1, tp=3))
    del world.shards[unlucky]
    world.heartbeat()
    world.start(1, tp=3)
    world.heartbeat(2)
    assert (serving(world), group.resize_error) == ((0, 1, 2), "")


@pytest.mark.parametrize(("size", "heartbeats"), [(2, 2), (3, PATIENCE + 2)])
def test_a_new_router_takes_over_a_group_that_has_lost_a_rank(size, heartbeats):
    world = World(SHRINK_AFTER)
    for rank in (0, 2):
        world.start(rank, tp=3, has_served=True, partition={"size": size})
    world.heartbeat(heartbeats)
    assert serving(world) == (0, 2)


@pytest.mark.parametrize(
    ("heir", "kept"),
    [({"pages": 1, "swap": 1}, (True, True)), ({"swap": 1}, (False, True)), ({}, (False, False))],
)
def test_a_tier_is_kept_only_if_every_rank_has_it_as_of_the_last_result(heir, kept):
    world = trio(kept={"pages": 1, "swap": 1})
    world.membership.groups["g"].step_returned()
    del world.shards[b"2"]
    world.start(1, tp=3, kept=heir)
    world.heartbeat(4)
    assert (world.events[-1].kept_pages, world.events[-1].kept_swap) == kept


def test_a_cache_that_missed_an_epoch_is_not_kept():
    world = shrunk()
    world.membership.groups["g"].step_returned()
    for report in world.shards.values():
        report.kept.pages = 2
    world.start(1, tp=3, kept={"pages": 1})
    world.heartbeat(2)
    assert (serving(world), world.events[-1].kept_pages) == ((0, 1, 2), False)


@pytest.mark.parametrize(
    ("busy", "blocked", "seconds"), [("g", True, 2), ("g", False, 6.5), ((), True, 6.5)]
)
def test_a_silent_rank_is_dropped_early_only_if_its_peers_wait_for_it(busy, blocked, seconds):
    world = trio(blocked=blocked)
    world.report(b"2")
    world.heartbeat(int(seconds / HEARTBEAT_SECONDS) - 1, silent=[b"2"], busy=busy)
    assert serving(world)
    world.heartbeat(silent=[b"2"], busy=busy)
    assert world.membership.groups["g"].roster.absent[1].unresponsive


def test_a_silent_rank_whose_steps_return_is_not_dropped_early():
    world = trio(blocked=True)
    for _ in range(10):
        world.membership.groups["g"].step_returned()
        world.heartbeat(silent=[b"2"], busy="g")
    assert serving(world)


def test_a_replica_with_other_weights_is_refused_even_after_the_first_has_gone():
    def holding(digest):
        return {"files": [{"source": "m", "name": "a.safetensors", "digest": digest}]}

    world = trio(model=holding("old"))
    world.shards.clear()
    world.heartbeat(300)
    other, same = (world.start(0, tp=1, group=d, model=holding(d)) for d in ("new", "old"))
    world.heartbeat(2)
    assert "'a.safetensors' of 'm' differs" in world.refusals[other]
    assert [file.digest for file in world.welcomes[same].model.files] == ["old"]
    assert world.membership.groups["old"].ready


def test_a_new_router_does_not_take_its_weights_from_a_shard_that_has_yet_to_load():
    def holding(source):
        return {"weights": [{"file": {"source": source, "name": "model.safetensors"}}]}

    world = World(SHRINK_AFTER)
    fields = {"tp": 1, "has_served": True, "holdings": holding("acme/earlier"), "capacity": None}
    world.report(heir := world.start(0, **fields))
    loaded = wire.Report(capacity=capacity(), model={"files": [{"source": "acme/model"}]})
    world.shards[heir].ClearField("holdings")
    world.shards[heir].MergeFrom(loaded)
    world.heartbeat(2)
    assert (world.refusals, serving(world)) == ({}, (0,))
