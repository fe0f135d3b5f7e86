"""What no schema knows: that the chart's objects fit each other, and fit Shardline."""

from urllib.parse import urlsplit

import pytest
import yaml

from tests.deploy.rig import (
    CHART,
    VARIANTS,
    RefusedError,
    every_variant,
    groups,
    objects,
    parse,
    pod_of,
    render,
    routers,
)


def selected(labels, pods):
    return [pod for pod in pods if labels.items() <= pod.labels.items()]


def named(variant, kind, name):
    [found] = [each for each in objects(variant, kind) if each["metadata"]["name"] == name]
    return found


def rendered(kind, values):
    return [each for each in render(values) if each["kind"] == kind]


def admits(variant, source, target, port):
    """Whether the network policies let one pod connect to another of its namespace."""

    def allows(rule):
        peers = [peer["podSelector"] for peer in rule.get("from", ()) if "podSelector" in peer]
        known = "from" not in rule or any(selected(p["matchLabels"], [source]) for p in peers)
        return known and ("ports" not in rule or {"port": port} in rule["ports"])

    policies = [each["spec"] for each in objects(variant, "NetworkPolicy")]
    policies = [each for each in policies if selected(each["podSelector"]["matchLabels"], [target])]
    return not policies or any(allows(rule) for each in policies for rule in each["ingress"])


@every_variant
def test_shards_reach_their_own_router_before_it_is_ready(variant):
    pods = routers(variant) + groups(variant)
    assert len(routers(variant)) == VARIANTS[variant].get("cells", 1)
    for router, group in zip(routers(variant), groups(variant), strict=True):
        listening, _ = parse(router.args, router.env)
        dialling, _ = parse(group.args, group.env)
        url = urlsplit(dialling.router)
        service = named(variant, "Service", url.hostname)["spec"]
        assert selected(service["selector"], pods) == [router]
        assert service["publishNotReadyAddresses"]
        assert [port["port"] for port in service["ports"]] == [url.port]
        assert listening.shard_endpoint == f"tcp://[::]:{url.port}"
        assert listening.shard_secret
        assert listening.shard_secret == dialling.shard_secret
        assert [pod for pod in pods if admits(variant, pod, router, url.port)] == [group]
        assert [pod for pod in pods if admits(variant, pod, group, 40_000)] == [group]


@every_variant
def test_clients_reach_only_ready_routers(variant):
    service = named(variant, "Service", "llm")["spec"]
    assert selected(service["selector"], routers(variant) + groups(variant)) == routers(variant)
    assert not service.get("publishNotReadyAddresses")
    settings, _ = parse(routers(variant)[0].args, routers(variant)[0].env)
    assert [port["port"] for port in service["ports"]] == [settings.port, settings.http_port]
    for each in objects(variant, "Service"):
        assert all(port["appProtocol"] for port in each["spec"]["ports"])


@every_variant
def test_probes_and_grace_periods_fit_the_processes(variant):
    router, group = routers(variant)[0], groups(variant)[0]
    (serving, _), (computing, _) = parse(router.args, router.env), parse(group.args, group.env)
    assert serving.host == computing.host == "::"
    sleeps = []
    for pod, port in [(router, serving.port), (group, computing.health_port)]:
        probes = [pod.container[f"{k}Probe"]["grpc"] for k in ("startup", "liveness", "readiness")]
        alive = {"port": port, "service": "liveness"}
        assert probes == [alive, alive, {"port": port}]
        sleeps.append(pod.container["lifecycle"]["preStop"]["sleep"]["seconds"])
        assert pod.spec["terminationGracePeriodSeconds"] > sleeps[-1] + serving.drain_timeout
        mounts = [mount["name"] for mount in pod.container["volumeMounts"]]
        assert mounts == [volume["name"] for volume in pod.spec["volumes"]]
    assert sleeps[0] < sleeps[1]


def test_a_pod_is_a_group_with_a_gpu_for_each_rank():
    for pod in groups("istio"):
        settings, ranks = parse(pod.args, pod.env)
        assert (settings.group, settings.tp, ranks) == (pod.name, 4, range(4))
        assert pod.container["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert "limits" not in groups("tuned")[0].container["resources"]


def test_the_pods_of_a_leader_worker_set_make_one_group():
    workload = named("linkerd-lws", "LeaderWorkerSet", "llm-cell-0")["spec"]
    assert workload["startupPolicy"] == "LeaderCreated"
    assert workload["leaderWorkerTemplate"]["restartPolicy"] == "None"
    size, leader = workload["leaderWorkerTemplate"]["size"], "llm-cell-0-0.llm-cell-0.ns"
    pod, held = groups("linkerd-lws")[0], []
    for index in range(size):
        env = {"LWS_LEADER_ADDRESS": leader, "LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": index}
        settings, ranks = parse(pod.args, pod.env | {k: str(v) for k, v in env.items()})
        assert (settings.group, settings.tp) == (leader, 8)
        held += ranks
    assert held == list(range(8))
    # LeaderWorkerSet makes a Service of its own name.
    assert all("cell" not in each["metadata"]["name"] for each in objects("linkerd-lws", "Service"))


@pytest.mark.parametrize(("pods", "stages", "tp"), [(1, 2, 2), (2, 2, 4), (2, 4, 2)])
def test_stages_divide_a_groups_ranks_within_a_pod_or_between_pods(pods, stages, tp):
    shape = {"ranksPerPod": 4, "podsPerGroup": pods, "pipelineParallelSize": stages}
    [workload] = rendered("Deployment" if pods == 1 else "LeaderWorkerSet", {"groups": shape})
    pod, last = pod_of(workload), {"LWS_GROUP_SIZE": str(pods), "LWS_WORKER_INDEX": str(pods - 1)}
    settings, ranks = parse(pod.args, pod.env | (last if pods > 1 else {}))
    assert (settings.tp, settings.pipeline_parallel_size) == (tp, stages)
    assert ranks == range(tp * stages)[-4:]


@every_variant
def test_one_budget_covers_every_pod(variant):
    [budget], pods = objects(variant, "PodDisruptionBudget"), routers(variant) + groups(variant)
    assert selected(budget["spec"]["selector"]["matchLabels"], pods) == pods
    assert budget["spec"]["maxUnavailable"] == 1


@pytest.mark.parametrize("key", ["kubernetes.io/hostname", "topology.kubernetes.io/zone"])
def test_a_group_avoids_every_other_cell_and_seeks_its_own_router(key):
    def matched(kind):
        found = []
        for each in group.spec["affinity"][kind]["preferredDuringSchedulingIgnoredDuringExecution"]:
            term = each["podAffinityTerm"]
            selector = term["labelSelector"]
            excluded = {(e["key"], *e["values"]) for e in selector.get("matchExpressions", ())}
            if term["topologyKey"] == key:
                chosen = selected(selector["matchLabels"], pods)
                found += [pod.name for pod in chosen if excluded.isdisjoint(pod.labels.items())]
        return sorted(found)

    pods, group = routers("tuned") + groups("tuned"), groups("tuned")[1]
    assert matched("podAffinity") == ["llm-router-1"]
    assert matched("podAntiAffinity") == sorted({pod.name for pod in pods} - {"llm-router-1"})


def test_routers_and_shards_mount_a_volume_at_the_same_path():
    for pod in routers("tuned") + groups("tuned"):
        assert VARIANTS["tuned"]["volumes"][0] in pod.spec["volumes"]
        assert VARIANTS["tuned"]["volumeMounts"][0] in pod.container["volumeMounts"]


def test_the_values_for_cpus_need_no_others_and_ask_for_no_gpu():
    values = yaml.safe_load((CHART / "values-cpu.yaml").read_text())
    assert {"image", "model"} <= values.keys()
    pod = pod_of(*rendered("Deployment", values))
    assert parse(pod.args, pod.env)[0].device == "cpu"
    assert pod.container["resources"]["limits"].keys() == {"cpu", "memory"}


def test_values_that_are_reused_from_the_first_release_mean_what_they_did():
    values = dict.fromkeys(["volumes", "volumeMounts", "spread", "listenAddress"])
    values["groups"] = {"pipelineParallelSize": None}
    values["service"] = {"type": "LoadBalancer", "ipFamilyPolicy": None}
    made = {(each["kind"], each["metadata"]["name"]): each for each in render(values)}
    assert "ipFamilyPolicy" not in made["Service", "llm"]["spec"]
    for pod in pod_of(made["StatefulSet", "llm-router"]), pod_of(made["Deployment", "llm-cell-0"]):
        assert parse(pod.args, pod.env)[0].host == "0.0.0.0"
        assert "affinity" not in pod.spec


def test_flags_arrive_as_they_were_written():
    router, group = routers("tuned")[0], groups("tuned")[0]
    (serving, _), (computing, _) = parse(router.args, router.env), parse(group.args, group.env)
    assert serving.max_unread_bytes == 8388608
    assert serving.lora == {"a": "org/a", "b": "/cache/b c"}
    assert serving.chat_template == VARIANTS["tuned"]["router"]["flags"]["chat-template"]
    assert (serving.trust_remote_code, serving.drain_timeout) == (False, 300)
    assert (serving.allow_runtime_updates, serving.max_loras, serving.max_lora_rank) == (
        True,
        8,
        64,
    )
    assert serving.speculative_config == {"method": "ngram", "num_speculative_tokens": 3}
    assert serving.api_key.get_secret_value() == "key/api-key"
    assert (computing.enforce_eager, computing.gpu_memory_utilization) == (True, 0.8)
    assert objects("tuned", "Secret") == []


def test_more_of_a_pods_spec_is_merged_into_the_charts():
    for pod in routers("tuned")[0], groups("tuned")[0]:
        context = pod.spec["securityContext"]
        assert (context["supplementalGroups"], context["fsGroup"]) == ([2000], 10001)


@pytest.mark.parametrize("variant", ["istio", "linkerd-lws"])
def test_each_cell_scales_on_its_own_routers_queue(variant):
    scalers = objects(variant, "ScaledObject")
    for scaler, router, group in zip(scalers, routers(variant), groups(variant), strict=True):
        target = scaler["spec"]["scaleTargetRef"]
        workload = named(variant, target["kind"], target["name"])
        assert workload["apiVersion"] == target["apiVersion"]
        assert workload["metadata"]["labels"].items() <= group.labels.items()
        assert "replicas" not in workload["spec"], "an upgrade would undo the scaling"
        for trigger in scaler["spec"]["triggers"]:
            assert f'{{namespace="ns", pod="{router.name}"}}' in trigger["metadata"]["query"]


def test_istio_carries_the_link_but_no_collective():
    router, group = routers("istio")[0], groups("istio")[0]
    prefix = "traffic.sidecar.istio.io/include"
    assert group.annotations[f"{prefix}InboundPorts"] == ""
    assert group.annotations[f"{prefix}OutboundIPRanges"] == ""
    assert group.annotations[f"{prefix}OutboundPorts"] == "5560,4317,4318"
    for pod in (router, group):
        drain = yaml.safe_load(pod.annotations["proxy.istio.io/config"])["terminationDrainDuration"]
        assert drain == f"{pod.spec['terminationGracePeriodSeconds']}s"


def test_linkerd_carries_the_link_as_opaque_through_the_network_policy():
    router, group = routers("linkerd-lws")[0], groups("linkerd-lws")[0]
    assert router.annotations["config.linkerd.io/opaque-ports"] == "5560"
    assert admits("linkerd-lws", group, router, 4143)
    low, high = map(int, group.annotations["config.linkerd.io/skip-outbound-ports"].split("-"))
    assert 5560 < low <= 32768 < 60999 <= high  # Linux's ephemeral ports


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"model": ""}, "model"),
        ({"cels": 2}, "cels"),
        ({"groups": {"perCell": 0}}, "perCell"),
        ({"mesh": {"kind": "consul"}}, "kind"),
        ({"autoscaling": {"enabled": True}}, "autoscaling.prometheus"),
        ({"autoscaling": {"enabled": True}, "groups": {"perCell": 5}}, "maxGroupsPerCell"),
        ({"router": {"flags": {"tls-cert": "a.pem"}}}, "cannot set tls-cert"),
        ({"groups": {"flags": {"tp": 2}}}, "cannot set tp"),
        ({"groups": {"flags": {"gpu": 1}}}, "cannot set gpu"),
        ({"groups": {"flags": {"pipeline-parallel-size": 2}}}, "cannot set pipeline-parallel-size"),
        (
            {"groups": {"ranksPerPod": 3, "pipelineParallelSize": 2}},
            "2, which does not divide .* 3",
        ),
        ({"volumes": [{"name": "shm", "emptyDir": {}}]}, "name shm, which is taken"),
        ({"volumeMounts": [{"name": "a", "mountPath": "/a"}]}, "a, which is not in volumes"),
        (
            {
                "volumes": [{"name": "a", "emptyDir": {}}],
                "volumeMounts": [{"name": "a", "mountPath": "/cache/"}],
            },
            "path /cache/, which is taken",
        ),
        ({"groups": {"pod": {"volumes": []}}}, "volumes"),
        ({"router": {"pod": {"terminationGracePeriodSeconds": 1}}}, "terminationGrace"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    with pytest.raises(RefusedError, match=complaint):
        render(values)


def test_a_release_whose_name_would_break_its_pods_is_refused():
    with pytest.raises(RefusedError, match="over 36 characters"):
        render({}, release="x" * 37)
