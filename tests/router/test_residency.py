"""Which adapters a group holds, and where sequences go during a reload."""

import random

from shardline_protos import wire_pb2 as wire
from shardline_router.adapters import LiveAdapter
from shardline_router.scheduling.dispatcher import Dispatcher
from tests.rig.simulation import WEIGHTS, capacity, sequence


class Group:
    """Its one shard fills a slot by the turn after it is asked to."""

    def __init__(self, slots):
        self.dispatcher = Dispatcher(recovery_timeout=1, fixed_adapters=1, slots=slots)
        self.dispatcher.open("g", capacity(), WEIGHTS)
        self.residency, self.scheduler = (
            self.dispatcher.residencies["g"],
            self.dispatcher.schedulers["g"],
        )
        self.holds, self.broken = [], set()

    def turn(self):
        self.holds = self.residency.wanted()
        names = [each.model.adapters[0].name if each.ticket else "" for each in self.holds]
        states = [
            wire.Fetched(
                ticket=each.ticket,
                done=True,
                error="gone" * (name in self.broken),
                files=[{"digest": name}],
            )
            for each, name in zip(self.holds, names, strict=True)
        ]
        self.dispatcher.settle_adapters("g", [wire.Report(slots=states)], [])
        for each in self.scheduler.waiting:
            wanted = self.residency.wanted()[each.adapter - 2]
            assert wanted.model.adapters[0] == each.request.live_adapter.spec
            assert wanted.ticket == self.holds[each.adapter - 2].ticket

    def ask(self, adapter):
        self.dispatcher.add(each := sequence([1], live_adapter=adapter))
        return each


def adapters(count):
    return [
        LiveAdapter(wire.Adapter(name=str(n)), [wire.WeightFile(digest=str(n))])
        for n in range(count)
    ]


def test_no_sequence_has_a_slot_that_holds_another_adapter_and_every_one_gets_its_turn():
    for dice in map(random.Random, range(20)):
        group, known, ages = Group(slots=dice.randint(1, 3)), adapters(6), {}
        for _ in range(200):
            # The first adapter is so popular that its slot would never fall idle by itself.
            ages[group.ask(known[0] if dice.random() < 0.9 else dice.choice(known))] = 0
            group.turn()
            for each in [*ages]:
                ages[each] += 1
                assert ages[each] < 90
                if each not in group.residency.parked and dice.random() < 0.5:
                    group.dispatcher.remove(each)
                    del ages[each]


def test_the_slot_that_has_gone_unused_for_longest_is_taken():
    group, (first, second, third) = Group(slots=2), adapters(3)
    for adapter in first, second, first, third:
        each = group.ask(adapter)
        group.turn(), group.turn()
        group.dispatcher.remove(each)
    assert [*map(group.residency.holds, (first, second, third))] == [True, False, True]


def test_a_new_adapter_gets_a_slot_ahead_of_those_that_sequences_wait_for():
    group, (wanted, new) = Group(slots=1), adapters(2)
    group.ask(wanted)
    group.residency.make_room([new], [])
    assert group.residency.wanted()[0].model.adapters[0] == new.spec


def test_an_adapter_that_can_no_longer_be_loaded_fails_only_its_own_requests():
    group, (good, bad) = Group(slots=2), adapters(2)
    group.broken.add("1")
    served, failed = group.ask(good), group.ask(bad)
    group.turn(), group.turn()
    [(which, error)] = group.dispatcher.failures
    assert (which, str(error)) == (failed, "the adapter can no longer be loaded: gone")
    assert [*group.scheduler.waiting] == [served]


def test_a_stream_that_has_begun_waits_for_its_own_weights_and_a_new_one_for_any():
    dispatcher, begun, new = Dispatcher(recovery_timeout=1), sequence([1]), sequence([2])
    dispatcher.open("a", capacity(), WEIGHTS, checkpoint="old")
    dispatcher.add(begun)
    begun.high_water_mark = 1
    dispatcher.set_reloading("a")
    dispatcher.add(new)
    for _ in range(10):
        dispatcher.heartbeat()
    assert (dispatcher.failures, dispatcher.has_drained("a")) == ([], False)

    dispatcher.open("b", capacity(), WEIGHTS, checkpoint="new")
    dispatcher.close("a", crashed=True)
    assert [*dispatcher.schedulers["b"].waiting] == [new]
    dispatcher.open("a", capacity(), WEIGHTS, checkpoint="old")
    assert [*dispatcher.schedulers["a"].waiting] == [begun]
