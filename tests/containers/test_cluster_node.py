"""The chart's pods under a real kubelet, with the values for CPUs and models from a volume."""

import json
import subprocess
import sys

import pytest

from shardline_protos import inference_pb2 as api
from shardline_router.api.sockets import join_address
from tests.containers.cluster import IPV4, IPV6, ROOT, eventually, is_ready, name_of, need
from tests.containers.cluster_node import cluster_with_node, import_image
from tests.containers.cluster_stand_ins import install_without_leader_worker_sets
from tests.containers.images import IMAGE, PODMAN, cpu_image
from tests.rig.checkpoints import save_llama
from tests.rig.families import save_adapter
from tests.rig.faults import outcome
from tests.rig.oracle import assert_greedy_matches, random_prompt

pytestmark = [pytest.mark.container, pytest.mark.timeout(1800)]

PROMPT = random_prompt(20)
VALUES = {
    "image": IMAGE,
    "model": "/models/old",
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
    "env": {"HF_HUB_OFFLINE": 1},
}


@pytest.fixture(scope="module", params=[[IPV6], [IPV4, IPV6]], ids=["ipv6", "dual-stack"])
def node(request, tmp_path_factory):
    need("curl")
    with cluster_with_node(tmp_path_factory.mktemp("node"), request.param) as cluster:
        with subprocess.Popen([*PODMAN, "save", cpu_image()], stdout=subprocess.PIPE) as saving:
            import_image(cluster, stdin=saving.stdout)
        yield cluster


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_adapter(folder / "adapter", save_llama(folder / "old"))
    save_llama(folder / "new", spread=0.25)
    subprocess.run(["chmod", "--recursive", "a+rX", folder], check=True)
    return folder


@pytest.fixture
def cluster(node, models):
    """With the claim `models`."""
    name = node.use_new_namespace()
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"]}
    volume = modes | {"capacity": size, "hostPath": {"path": str(models)}}
    claim = modes | {"resources": {"requests": size}, "volumeName": name}
    v1 = {"apiVersion": "v1"}
    node.create(
        v1 | {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume},
        v1 | {"kind": "PersistentVolumeClaim", "metadata": {"name": "models"}, "spec": claim},
    )
    yield node
    print(node.kubectl("get", "pods,events"))
    for pod in node.get("pods"):
        if pod["status"]["phase"] == "Running":
            print(node.kubectl("logs", name_of(pod), "--tail=40"))
    node.kubectl("delete", "statefulsets,deployments,pods", "--all", "--now")


def wait_until_serving(cluster, count):
    def serving():
        pods = cluster.get("pods")
        for pod in pods:
            assert not any(c["restartCount"] for c in pod["status"].get("containerStatuses", ()))
        staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return len(pods) == len(staying) == count and all(map(is_ready, pods)) and pods

    pods = eventually(serving, "every pod to be ready", timeout=300)
    for host in cluster.get("service/llm")["spec"]["clusterIPs"]:
        url = f"http://{join_address(host, 8000)}/health"
        retries = "--retry", 20, "--retry-all-errors", "--retry-delay", 1, "--max-time", 2
        cluster.run("curl", "--fail", *retries, url)
    return pods


def assert_streams(cluster, reference, **options):
    """Through each address of the Service, what transformers would say."""
    request = {"prompt": PROMPT, "temperature": 0, "max_tokens": 24, "ignore_eos": True}
    request = json.dumps(request | {"logprobs": 1} | options)
    client = "env", f"--chdir={ROOT}", sys.executable, "-m", "tests.containers.cluster_client"
    for host in cluster.get("service/llm")["spec"]["clusterIPs"]:
        lines = cluster.run(*client, join_address(host, 50051), request).split()
        whole = outcome(api.GenerateResponse.FromString(bytes.fromhex(line)) for line in lines)
        assert len(whole.token_ids) == 24
        assert_greedy_matches(reference, PROMPT, whole, tolerance=1e-3)


def in_router(cluster, *command):
    return cluster.kubectl("exec", "llm-router-0", "--", *command)


def test_two_stages_in_a_pod_serve_take_updates_and_outlive_their_router(cluster, models):
    flags = {
        "served-model-name": "tiny",
        "allow-runtime-updates": True,
        "lora": "tuned=/models/adapter",
        "speculative-config": {"method": "ngram"},
    }
    groups = {"ranksPerPod": 2, "pipelineParallelSize": 2}
    values = VALUES | {"router": {"flags": flags}, "groups": groups}
    cluster.helm("install", values=values)
    wait_until_serving(cluster, 2)
    assert "shm" in in_router(cluster, "shardline", "status")
    assert_streams(cluster, models / "old")
    assert_streams(cluster, models / "adapter", model="tuned")

    address = "--address=llm-router-0.llm-routers:50051"
    in_router(cluster, "shardline", "reload", "/models/new", address)
    assert_streams(cluster, models / "new")

    cluster.helm("upgrade", values=values | {"model": "/models/new"})
    cluster.kubectl("rollout", "status", "statefulset/llm-router", "--timeout=300s")
    wait_until_serving(cluster, 2)
    assert_streams(cluster, models / "new")
    assert "the router refused" not in cluster.kubectl("logs", "deployment/llm-cell-0")


def test_a_stage_in_each_pod_serves_and_an_evicted_one_is_replaced(cluster, models):
    groups = {"podsPerGroup": 2, "pipelineParallelSize": 2}
    install_without_leader_worker_sets(cluster, VALUES | {"groups": groups})
    _, last, _ = wait_until_serving(cluster, 3)
    assert "gloo" in in_router(cluster, "shardline", "status")
    assert_streams(cluster, models / "old")

    eventually(lambda: cluster.evict(last), "the budget to count them")
    wait_until_serving(cluster, 3)
    assert_streams(cluster, models / "old")
