"""What plays the parts of kubelets, and of the LeaderWorkerSet controller."""

import json

import yaml

from tests.containers.cluster import eventually, is_ready, name_of
from tests.deploy.rig import template_of

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"


def cell_of(pod):
    labels = pod["metadata"]["labels"]
    return labels.get("shardline/cell") or labels["apps.kubernetes.io/pod-index"]


def role_of(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


def serving_cells(pods):
    """Those that have a router and a group among `pods`."""
    routers, groups = (
        {cell_of(pod) for pod in pods if role_of(pod) == role} for role in ("router", "group")
    )
    return routers & groups


class MadeUpNodes:
    """Nodes that run nothing. `zones` has each one's zone, or None."""

    def __init__(self, cluster, zones):
        self._cluster = cluster
        self.labels = {
            f"node-{n}": {HOST: f"node-{n}"} | ({ZONE: zone} if zone else {})
            for n, zone in enumerate(zones)
        }
        room = {"cpu": "16", "memory": "64Gi", "pods": "110"}
        status = {"capacity": room, "allocatable": room}
        node = {"apiVersion": "v1", "kind": "Node", "status": status}
        named = ({"name": name, "labels": labels} for name, labels in self.labels.items())
        cluster.create(*(node | {"metadata": metadata} for metadata in named))
        cluster.kubectl("taint", "nodes", "--all", "node.kubernetes.io/not-ready-")

    def place_of(self, pod, key):
        return self.labels[pod["spec"]["nodeName"]][key]

    def scheduled(self, count):
        def pods():
            found = self._cluster.get("pods")
            placed = [pod for pod in found if "nodeName" in pod["spec"]]
            return len(found) == len(placed) == count and placed

        return eventually(pods, f"{count} pods to be scheduled")

    def finish_deletions(self):
        for pod in self._cluster.get("pods"):
            if "deletionTimestamp" in pod["metadata"]:
                self._cluster.kubectl("delete", "pod", name_of(pod), "--force", "--wait=false")

    def report(self, pods, ready):
        """Says that `pods` are running, and waits for the budgets to have counted them."""
        conditions = [{"type": "Ready", "status": str(ready)}]
        patch = json.dumps({"status": {"phase": "Running", "conditions": conditions}})
        names = map(name_of, pods)
        self._cluster.kubectl("patch", "pods", *names, "--subresource=status", f"--patch={patch}")

        def counted():
            live = [
                p for p in self._cluster.get("pods") if "deletionTimestamp" not in p["metadata"]
            ]
            healthy = [each["status"]["currentHealthy"] for each in self._cluster.get("pdb")]
            return sum(healthy) == sum(map(is_ready, live))

        eventually(counted, "the budgets")


def install_without_leader_worker_sets(cluster, values):
    """Each cell gets one group, as a StatefulSet whose pods have the controller's variables."""
    manifests = list(filter(None, yaml.safe_load_all(cluster.helm("template", values=values))))
    cluster.create(*(_stateful(m) if m["kind"] == "LeaderWorkerSet" else m for m in manifests))


def _stateful(workload):
    template, size = template_of(workload), workload["spec"]["leaderWorkerTemplate"]["size"]
    index = {"fieldRef": {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}}
    template["spec"]["containers"][0]["env"] += [
        {"name": "LWS_LEADER_ADDRESS", "value": f"{name_of(workload)}-0"},
        {"name": "LWS_GROUP_SIZE", "value": str(size)},
        {"name": "LWS_WORKER_INDEX", "valueFrom": index},
    ]
    spec = {
        "replicas": size,
        "serviceName": name_of(workload),
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": template["metadata"]["labels"]},
        "template": template,
    }
    return workload | {"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": spec}
