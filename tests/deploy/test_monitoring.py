"""The rules, the dashboard and KEDA's queries, against promtool and a real server's metrics."""

import json
import re
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.rig import CHART, DEPLOY, RefusedError, objects, run

RULE_TESTS = Path(__file__).with_name("alerts.test.yaml")
RULES = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def exposed(server):
    server.client.generate("Once upon a time", max_tokens=4)
    with urlopen(f"http://{server.http_address}/metrics") as response:
        return response.read().decode()


@pytest.fixture(scope="module")
def queries():
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    drawn = [target["expr"] for panel in panels for target in panel["targets"]]
    triggers = objects("istio", "ScaledObject")[0]["spec"]["triggers"]
    return [
        *(query.replace("$__rate_interval", "1m") for query in drawn),
        *(trigger["metadata"]["query"] for trigger in triggers),
        *(rule["expr"] for rule in RULES),
    ]


def test_promtool_objects_only_to_the_names_that_vllm_chose(exposed):
    with pytest.raises(RefusedError) as refusal:
        run("promtool", "check", "metrics", input=exposed)
    for line in str(refusal.value).strip().splitlines():
        assert re.fullmatch(r"vllm:\w+ metric names should not contain ':'", line) or line == (
            'vllm:iteration_tokens_total non-counter metrics should not have "_total" suffix'
        )


def test_every_series_that_is_asked_for_is_exposed(exposed, queries):
    samples = [s for family in text_string_to_metric_families(exposed) for s in family.samples]
    for query in queries:
        selectors = re.findall(r"((?:shardline_|vllm:)\w+)(?:\{(.*?)\})?", query)
        assert selectors or query.startswith("up{")
        for name, matchers in selectors:
            labels = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            ours = {(k, v) for k, v in labels.items() if k not in ("job", "namespace", "pod")}
            assert any(s.name == name and ours <= s.labels.items() for s in samples), query


def test_every_query_is_promql(queries, tmp_path):
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (file := tmp_path / "rules.yaml").write_text(
        yaml.dump({"groups": [{"name": "all", "rules": rules}]})
    )
    assert f"{len(queries)} rules found" in run("promtool", "check", "rules", file)


def test_prometheus_accepts_its_config_and_rules(tmp_path):
    for file in (DEPLOY / "compose/prometheus.yaml", CHART / "alerts.yaml"):
        (tmp_path / file.name).write_text(file.read_text())  # side by side, as Compose mounts them
    output = run("promtool", "check", "config", tmp_path / "prometheus.yaml")
    assert f"{len(RULES)} rules found" in output


def test_each_alert_fires_for_the_sick_router_alone():
    assert "SUCCESS" in run("promtool", "test", "rules", RULE_TESTS)
    assert all(rule["alert"] in RULE_TESTS.read_text() for rule in RULES)


def test_a_releases_rules_watch_its_own_job():
    [monitor], [rules] = objects("istio", "PodMonitor"), objects("istio", "PrometheusRule")
    job = monitor["spec"]["podMetricsEndpoints"][0]["relabelings"][0]["replacement"]
    for rule in rules["spec"]["groups"][0]["rules"]:
        assert set(re.findall(r'job="(.*?)"', rule["expr"])) == {job}
