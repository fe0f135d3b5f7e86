"""The chart under a real API server, controller manager and scheduler, with made-up nodes."""

import pytest

from tests.containers.cluster import IPV4, IPV6, control_plane, eventually, name_of
from tests.containers.cluster_stand_ins import (
    HOST,
    ZONE,
    MadeUpNodes,
    cell_of,
    install_without_leader_worker_sets,
    role_of,
    serving_cells,
)
from tests.deploy.rig import VARIANTS

pytestmark = pytest.mark.container


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster"), [IPV4, IPV6]) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    shared.use_new_namespace()
    yield shared
    shared.kubectl("delete", "nodes,statefulsets,deployments", "--all", "--wait=false")
    shared.kubectl("delete", "pods", "--all", "--force", "--wait=false")


def find(pods, role, cell):
    return next(pod for pod in pods if (role_of(pod), cell_of(pod)) == (role, str(cell)))


def two_ready_cells(cluster, zones=(None, None)):
    nodes = MadeUpNodes(cluster, zones)
    cluster.helm("install", values={"cells": 2})
    nodes.report(pods := nodes.scheduled(4), ready=True)
    return nodes, pods


@pytest.mark.parametrize("variant", ["default", "tuned"])
def test_its_pods_are_admitted_as_restricted(cluster, variant):
    cluster.helm("install", values=VARIANTS[variant])
    count = 2 * VARIANTS[variant].get("cells", 1)
    eventually(lambda: len(cluster.get("pods")) == count, "its pods")


@pytest.mark.parametrize(("first", "second"), [("router", "group"), ("group", "router")])
def test_a_drain_cannot_take_a_part_of_each_cell(cluster, first, second):
    nodes, pods = two_ready_cells(cluster)
    other = find(pods, second, 1)
    assert cluster.evict(find(pods, first, 0))
    assert not cluster.evict(other)
    assert not cluster.evict(find(pods, first, 1))

    nodes.finish_deletions()
    pods = nodes.scheduled(4)
    nodes.report([pod for pod in pods if cell_of(pod) == "0"], ready=False)
    assert not cluster.evict(other), "the replacement is not yet ready"
    nodes.report(pods, ready=True)
    assert cluster.evict(other)


def test_a_budget_for_each_role_would_let_it(cluster):
    nodes, pods = two_ready_cells(cluster)
    cluster.kubectl("delete", "pdb", "--all")
    for role in "router", "group":
        selector = f"--selector=app.kubernetes.io/component={role}"
        cluster.kubectl("create", "pdb", role, selector, "--max-unavailable=1")
    nodes.report(pods, ready=True)
    assert cluster.evict(find(pods, "router", 0))
    assert cluster.evict(find(pods, "group", 1))


def test_the_rest_of_a_stopped_cell_does_not_block_a_drain(cluster):
    nodes, pods = two_ready_cells(cluster)
    assert cluster.evict(find(pods, "router", 0))
    nodes.report([group := find(pods, "group", 0)], ready=False)
    assert cluster.evict(group)
    assert not cluster.evict(find(pods, "group", 1))


@pytest.mark.parametrize(
    ("zones", "cells", "per_cell"),
    [([None] * 2, 2, 1), ([None] * 4, 2, 2), ("aaabbb", 2, 1), ("aabb", 2, 2), ("aabbcc", 3, 1)],
    ids=str,
)
def test_no_node_or_zone_holds_a_vital_part_of_two_cells(cluster, zones, cells, per_cell):
    nodes = MadeUpNodes(cluster, zones)
    cluster.helm("install", values={"cells": cells, "groups": {"perCell": per_cell}})
    pods = nodes.scheduled(cells * (1 + per_cell))
    layout = {name_of(pod): pod["spec"]["nodeName"] for pod in pods}
    for key in [HOST, ZONE] if zones[0] else [HOST]:
        for lost in {nodes.place_of(pod, key) for pod in pods}:
            left = [pod for pod in pods if nodes.place_of(pod, key) != lost]
            assert len(serving_cells(left)) >= cells - 1, layout


def test_the_groups_of_a_cell_spread_over_zones(cluster):
    nodes = MadeUpNodes(cluster, "aabbcc")
    cluster.helm("install", values={"groups": {"perCell": 3}})
    groups = [pod for pod in nodes.scheduled(4) if role_of(pod) == "group"]
    assert {nodes.place_of(pod, ZONE) for pod in groups} == set("abc")


def test_the_pods_of_one_group_take_several_nodes_of_one_zone(cluster):
    nodes = MadeUpNodes(cluster, "aabbcc")
    values = {"groups": {"podsPerGroup": 2, "pipelineParallelSize": 2}}
    install_without_leader_worker_sets(cluster, values)
    stages = [pod for pod in nodes.scheduled(3) if role_of(pod) == "group"]
    assert [len({nodes.place_of(pod, key) for pod in stages}) for key in (HOST, ZONE)] == [2, 1]


def test_one_node_is_enough(cluster):
    two_ready_cells(cluster, zones="a")


def test_clients_get_both_families_and_shards_one(cluster):
    cluster.helm("install", values={})
    families = {name_of(each): each["spec"]["ipFamilies"] for each in cluster.get("services")}
    both = ["IPv4", "IPv6"]
    assert families == {"llm": both, "llm-routers": both, "llm-router-0": ["IPv4"]}


def test_an_upgrade_keeps_the_shard_secret(cluster):
    cluster.helm("install", values={})
    before = cluster.get("secret/llm-shard-secret")["data"]
    cluster.helm("upgrade", values={"cells": 2})
    assert cluster.get("secret/llm-shard-secret")["data"] == before
