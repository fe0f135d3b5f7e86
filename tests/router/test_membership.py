import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from shardline_protos import HEARTBEAT_SECONDS
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.membership import Closed, Opened
from tests.rig.simulation import capacity
from tests.rig.world import TIMEOUT, World


@pytest.fixture
def world():
    world = World()
    world.start(0, capacity=capacity(pages=9))
    world.start(1, capacity=capacity(rows=3))
    world.heartbeat(2)
    assert world.events == [Opened("g", capacity(pages=9, rows=3), ("w",))]
    return world


def test_each_shard_is_given_its_rank_and_the_size_in_whatever_order_they_join():
    world = World()
    shards = {rank: world.start(rank, tp=3) for rank in (2, 0, 1)}
    world.heartbeat(2)
    assert world.ranks == {shard: wire.Rank(index=n, size=3) for n, shard in shards.items()}


def test_a_shard_that_goes_is_a_warning_only_once_its_group_has_served(world, caplog):
    starting = world.start(0, group="new")
    world.heartbeat()
    del world.shards[starting]  # Its exit reason may yet be unread.
    world.heartbeat()
    assert (world.membership.groups["new"].members, caplog.messages) == ({}, [])
    del world.shards[b"1"]
    world.heartbeat()
    assert [(r.levelname, "disconnected" in r.message) for r in caplog.records] == [
        ("WARNING", True)
    ]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (
            {"model": {"source": "acme/other"}},
            "holds 'acme/other' and the router serves 'acme/model'",
        ),
        ({"model": {"source": "acme/model", "revision": "xyz"}}, "revision 'xyz'"),
        (
            {"model": {"source": "acme/model", "revision": "abc", "adapters": [{"name": "sql"}]}},
            "holds the adapters ['sql=@'] and the router serves [] (--lora)",
        ),
        (
            {"model": {"source": "acme/model", "revision": "abc", "overrides": '{"a": 1}'}},
            "--hf-overrides",
        ),
        ({"protocol": 99}, "speaks protocol 99"),
        ({"tp": 3}, "has 2 ranks, not 3"),
        ({"group": "new", "tp": 2**31 - 1}, "at most 4,096 ranks"),
        ({"group": "new", "capacity": capacity(rows=2**31 - 1)}, "has 2,147,483,647 rows"),
        ({"group": "new", "capacity": capacity(pages=0)}, "has 0 pages"),
        ({"group": "new", "capacity": capacity(states=1)}, "a sequence needs 3"),
        ({"group": "new", "capacity": capacity(windows=[-1])}, "the windows [-1]"),
        ({"group": "new", "capacity": capacity(windows=[0] * 257)}, "which no model has"),
        ({"group": "new", "weights": []}, "0 digests of its weights, not 1"),
        ({"group": "a\nb"}, r"'a\nb'"),
        ({}, "already has a live rank 1"),
    ],
)
def test_a_shard_that_does_not_belong_is_told_why_and_disturbs_nothing(world, fields, reason):
    stranger = world.start(1, **fields)
    world.heartbeat(5)
    assert reason in world.refusals[stranger]
    assert len(world.events) == 1


def test_a_replacement_that_comes_before_the_death_is_noticed_waits_for_the_rank(world):
    world.start(1)
    world.heartbeat(int(TIMEOUT / HEARTBEAT_SECONDS) + 4, silent=[b"2"])
    assert not world.refusals
    assert [type(event) for event in world.events] == [Opened, Closed, Opened]


def test_a_rank_that_would_pad_its_steps_otherwise_is_refused():
    world = World()
    world.start(0, weights=["w"], padding="--max-num-seqs 256")
    other = world.start(1, weights=["w"], padding="--enforce-eager")
    world.heartbeat(2)
    assert "has '--enforce-eager' and rank 0 (pid 0 on '') has '--max" in world.refusals[other]
    assert not world.events


def test_a_rank_that_has_loaded_other_weights_is_refused(world):
    del world.shards[b"2"]
    world.heartbeat()
    newcomer = world.start(1, weights=["new"])
    world.heartbeat()
    assert "its weight files, or its --dtype" in world.refusals[newcomer]


def test_a_rank_that_takes_back_its_capacity_is_refused(world):
    world.shards[b"1"].ClearField("capacity")
    world.heartbeat()
    assert "now reports no capacity" in world.refusals[b"1"]


def test_messages_of_an_old_epoch_have_no_sender(world):
    old = world.epochs[b"1"]
    assert world.membership.member(b"1", old)
    assert not world.membership.member(b"1", wire.Epoch(router=old.router ^ 1, number=old.number))
    world.membership.lose(b"2")
    assert not world.membership.member(b"1", old)


def test_reports_still_queued_on_an_old_connection_do_not_displace_the_new_one(world):
    world.shards[b"new"] = wire.Report(number=100)
    world.shards[b"new"].MergeFrom(world.shards[b"2"])
    world.heartbeat(10)
    assert [type(event) for event in world.events] == [Opened, Closed, Opened]


def test_a_draining_router_keeps_shards_that_want_to_leave(world):
    world.membership.keep_leavers = world.shards[b"1"].leaving = True
    world.heartbeat(3)
    assert (world.refusals, len(world.events)) == ({}, 1)


class AnyHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()

    def pick(self, index):
        return (
            [*self.world.shards][index % len(self.world.shards) :][:1] if self.world.shards else []
        )

    @rule(rank=st.integers(0, 1))
    def start(self, rank):
        self.world.start(rank)

    @rule(index=st.integers(0, 9), fault=st.sampled_from(["die", "leave", "break", "freeze"]))
    def disturb(self, index, fault):
        for connection in self.pick(index):
            report = self.world.shards[connection]
            if fault == "die":
                del self.world.shards[connection]
            report.leaving |= fault == "leave"
            report.broken = "peer" if fault == "break" else ""
            self.world.heartbeat(index, silent=[connection] if fault == "freeze" else [])
            report.broken = ""

    def teardown(self):
        """Whatever happened, opens and closes alternate, and a whole group ends up open."""
        self.world.start(0)
        self.world.start(1)
        self.world.heartbeat(12)
        kinds = [type(event) for event in self.world.events]
        assert kinds == [Opened, Closed] * (len(kinds) // 2) + [Opened]
        assert len(self.world.shards) == 2


TestAnyHistory = AnyHistory.TestCase
