from dataclasses import replace

import pytest
import torch

from shardline_shard.collectives.gpu.peer_access import Link, Verdict
from tests.rig.interpreter import interpret_without_a_gpu

interpret_without_a_gpu()

from shardline_kernels.peers import MOST_RANKS, Layout  # noqa: E402
from shardline_shard.collectives.gpu.agreement import GpuInfo, objection, obstacles, sharing_warning  # noqa: E402

GPUS = ["a", "b", "c"]


def cards(*broken):
    links = {(a, b): Link(a, b, atomics=True) for a in range(3) for b in range(3)}
    links |= {(link.source, link.target): link for link in broken}
    verdict = Verdict(list(links.values()))
    return [GpuInfo(GPUS[own], 132, False, "", obstacles(verdict, GPUS, own)) for own in range(3)]


def test_ranks_that_all_reach_each_other_have_no_objection():
    assert objection(cards()) == objection([cards()[0]] * 2) == ""


def test_a_bad_link_outside_the_group_does_not_count():
    assert objection(cards(Link(0, 2, fault="lost"))[:2]) == ""


@pytest.mark.parametrize(
    ("group", "words"),
    [
        (cards(Link(2, 1, fault="lost")), "rank 2 cannot use the GPU of rank 1: lost"),
        (cards(Link(0, 2)), "not joined by NVLink"),
        ([cards()[0], GpuInfo("z", 132, False, "", {"z": ""})], "on another host"),
        ([cards()[0], replace(cards()[1], refusal="a flag is set")], "rank 1: a flag is set"),
        (cards() * 3, "at most 8 ranks"),
    ],
)
def test_one_obstacle_decides_for_the_group(group, words):
    assert words in objection(group)


def test_ranks_that_share_a_gpu_are_named_with_the_remedy():
    a, b, c = cards()
    assert sharing_warning([a, b, c]) == ""
    warning = sharing_warning([a, b, a, c, b, a])
    assert "ranks 0, 2 and 5 share a; ranks 1 and 4 share b." in warning
    assert "Lower --tp to 3" in warning


def method(ranks, tokens):
    layout = Layout(ranks, 4096, torch.bfloat16)
    return "nccl" if layout.prefers_nccl(tokens) else 1 + layout.takes_two_shots(tokens)


def test_the_more_ranks_there_are_the_sooner_a_message_leaves_each_method():
    assert [method(2, tokens) for tokens in (1, 4096, 4097)] == [1, 1, "nccl"]
    assert [method(8, tokens) for tokens in (16, 17, 64, 65)] == [1, 2, 2, "nccl"]
    for tokens in (2**power for power in range(14)):
        methods = [method(ranks, tokens) for ranks in range(2, MOST_RANKS + 1)]
        assert methods == sorted(methods, key=[1, 2, "nccl"].index)
