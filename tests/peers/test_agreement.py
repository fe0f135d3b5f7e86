from dataclasses import replace

import pytest

from shardline_shard.collectives.peer_access import Link, Verdict
from tests.rig.interpreter import interpret_without_a_gpu

interpret_without_a_gpu()

from shardline_shard.collectives.agreement import Card, objection, obstacles  # noqa: E402

GPUS = ["a", "b", "c"]


def cards(*broken):
    links = {(a, b): Link(a, b, atomics=True) for a in range(3) for b in range(3)}
    links |= {(link.source, link.target): link for link in broken}
    verdict = Verdict(list(links.values()))
    return [Card(GPUS[own], 132, False, "", obstacles(verdict, GPUS, own)) for own in range(3)]


def test_ranks_that_all_reach_each_other_have_no_objection():
    assert objection(cards()) == objection([cards()[0]] * 2) == ""


def test_a_bad_link_outside_the_group_does_not_count():
    assert objection(cards(Link(0, 2, fault="lost"))[:2]) == ""


@pytest.mark.parametrize(
    ("group", "words"),
    [
        (cards(Link(2, 1, fault="lost")), "rank 2 cannot use the GPU of rank 1: lost"),
        (cards(Link(0, 2)), "not joined by NVLink"),
        ([cards()[0], Card("z", 132, False, "", {"z": ""})], "on another host"),
        ([cards()[0], replace(cards()[1], refusal="a flag is set")], "rank 1: a flag is set"),
        (cards() * 3, "at most 8 ranks"),
    ],
)
def test_one_obstacle_decides_for_the_group(group, words):
    assert words in objection(group)
