"""Runs the tools that read deploy/, and reads a command line as `shardline` would."""

import functools
import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from click.testing import CliRunner

from shardline.cli import main, servers

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"

_SCALED = {
    "cells": 2,
    "autoscaling": {"enabled": True, "prometheus": "http://prometheus.watching:9090"},
    "monitoring": {"enabled": True, "labels": {"release": "watcher"}},
}
_SHARING = {"securityContext": {"supplementalGroups": [2000]}}
VARIANTS = {
    "default": {},
    "tuned": {
        "cells": 3,
        "drainSeconds": 300,
        "imagePullSecrets": [{"name": "registry"}],
        "env": {"SHARDLINE_LOG_FORMAT": "text", "HF_HUB_OFFLINE": 1},
        "secrets": {"shardSecret": "ours", "apiKey": "key", "hfToken": "hub"},
        "cache": {"persistentVolumeClaim": {"claimName": "models"}},
        "volumes": [{"name": "adapters", "persistentVolumeClaim": {"claimName": "adapters"}}],
        "volumeMounts": [{"name": "adapters", "mountPath": "/adapters", "readOnly": True}],
        "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
        "router": {
            "flags": {
                "max-unread-bytes": 8388608,
                "lora": ["a=org/a", "b=/cache/b c"],
                "chat-template": '{{ messages[0]["content"] }}: #\n',
                "trust-remote-code": False,
                "allow-runtime-updates": True,
                "max-loras": 8,
                "max-lora-rank": 64,
                "speculative-config": {"method": "ngram", "num_speculative_tokens": 3},
            },
            "pod": _SHARING | {"nodeSelector": {"pool": "small"}},
        },
        "groups": {
            "device": "cpu",
            "ranksPerPod": 2,
            "flags": {"enforce-eager": True, "gpu-memory-utilization": 0.8},
            "pod": _SHARING | {"tolerations": [{"operator": "Exists"}]},
        },
    },
    "istio": _SCALED | {"mesh": {"kind": "istio"}, "groups": {"ranksPerPod": 4}},
    "linkerd-lws": _SCALED
    | {"mesh": {"kind": "linkerd"}, "groups": {"ranksPerPod": 4, "podsPerGroup": 2}},
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


class RefusedError(Exception):
    pass


def run(tool, *arguments, **options):
    if not (path := shutil.which(tool)):
        pytest.skip(f"needs {tool}")
    done = subprocess.run([path, *arguments], capture_output=True, text=True, **options)
    if done.returncode:
        raise RefusedError(done.stdout + done.stderr)
    return done.stdout


def render(values, release="llm"):
    values = json.dumps({"image": "shardline:test", "model": "org/model"} | values)
    text = run("helm", "template", release, CHART, "--namespace=ns", "--values=-", input=values)
    return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]


@functools.cache
def _rendered(variant):
    return render(VARIANTS[variant])


def objects(variant, *kinds):
    return [each for each in _rendered(variant) if not kinds or each["kind"] in kinds]


def routers(variant):
    """Each cell's router, as the StatefulSet would make its pod."""
    [workload] = objects(variant, "StatefulSet")
    template = workload["spec"]["template"]
    names = [f"{workload['metadata']['name']}-{n}" for n in range(workload["spec"]["replicas"])]
    return [_pod(template, name, {"statefulset.kubernetes.io/pod-name": name}) for name in names]


def groups(variant):
    """One pod of each cell's groups."""
    workloads = objects(variant, "Deployment", "LeaderWorkerSet")
    return [pod_of(each) for each in workloads]


def pod_of(workload):
    return _pod(template_of(workload), f"{workload['metadata']['name']}-x", {})


def template_of(workload):
    spec = workload["spec"]
    return spec.get("template") or spec["leaderWorkerTemplate"]["workerTemplate"]


def _pod(template, name, labels):
    [container] = template["spec"]["containers"]
    env = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

    for variable in container["env"]:
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                value = name
            case {"valueFrom": {"secretKeyRef": secret}}:
                value = f"{secret['name']}/{secret['key']}"
            case _:
                value = expand(variable["value"])
        assert variable["name"] not in env
        env[variable["name"]] = value
    return SimpleNamespace(
        name=name,
        labels=template["metadata"]["labels"] | labels,
        annotations=template["metadata"]["annotations"],
        spec=template["spec"],
        container=container,
        args=[expand(argument) for argument in container["args"]],
        env=env,
    )


def image_env():
    lines = re.findall(r"^ENV (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    pairs = (pair.split("=", 1) for line in lines for pair in line.split())
    return {name: value for name, value in pairs if name.startswith("SHARDLINE_")}


def parse(arguments, env):
    """What the image's command would start: its settings, and the ranks that it would supervise."""
    env = image_env() | env
    known = set()
    for parameter in main.commands[arguments[0]].params:
        known.update([parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar)
    assert {name for name in env if name.startswith("SHARDLINE_")} <= known
    start = mock.Mock()
    starters = dict.fromkeys(["become_router", "become_shard", "NodeSupervisor"], start)
    start.side_effect = SystemExit(0)
    with mock.patch.multiple(servers, start_logging=mock.DEFAULT, **starters):
        result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    settings, _, *rest = start.call_args.args
    return settings, next((each for each in rest if isinstance(each, range)), None)
