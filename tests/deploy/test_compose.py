import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.deploy.rig import DEPLOY, ROOT, RefusedError, parse, run
from tests.rig.proxy import Proxy

FILE = DEPLOY / "compose/compose.yaml"


def configure(**env):
    env = {"PATH": os.environ["PATH"]} | env
    return json.loads(run("docker-compose", "--file", FILE, "config", "--format=json", env=env))


@pytest.fixture(scope="module")
def services():
    return configure(SHARDLINE_SHARD_SECRET="secret")["services"]


def started_by(service):
    env = {name: value for name, value in service["environment"].items() if value is not None}
    return parse(service["command"], env)


def test_one_container_holds_a_whole_group_of_the_routers(services):
    router, _ = started_by(services["router"])
    shard, ranks = started_by(services["shards"])
    assert (shard.tp, ranks) == (2, range(2))
    assert shard.router == router.shard_endpoint.replace("[::]", "router")
    assert shard.shard_secret == router.shard_secret
    assert router.host == "::"
    published = [port["target"] for port in services["router"]["ports"]]
    assert published == [router.port, router.http_port]
    [scraped] = yaml.safe_load((FILE.parent / "prometheus.yaml").read_text())["scrape_configs"]
    assert scraped["static_configs"] == [{"targets": [f"router:{router.http_port}"]}]


def test_the_health_check_passes_on_a_ready_router(services, server):
    _, _, *arguments = services["router"]["healthcheck"]["test"]
    arguments = [each.replace("localhost:8000", server.http_address) for each in arguments]
    assert server.http_address in arguments[-1]
    with Proxy() as proxy:
        subprocess.run([sys.executable, *arguments], check=True, env=os.environ | proxy.env)


def test_mounted_files_exist_and_ports_stay_on_loopback(services):
    for service in services.values():
        mounts = [each["source"] for each in service.get("volumes", ()) if each["type"] == "bind"]
        assert all(Path(source).is_file() for source in mounts)
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))


def test_there_is_no_default_secret():
    with pytest.raises(RefusedError, match="SHARDLINE_SHARD_SECRET"):
        configure()


def test_both_images_run_shardline_as_the_charts_user(services):
    build = services["router"]["build"]
    text = Path(build["context"], build["dockerfile"]).read_text()
    stages = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", text, re.M | re.S))
    assert 'ENTRYPOINT ["shardline"]' in stages["runtime"]
    for target in (build["target"], "cuda"):
        assert stages[target].split()[-2:] == ["USER", "10001:10001"]


def test_both_images_install_only_the_versions_that_are_tested():
    text = (DEPLOY / "Dockerfile").read_text()
    installs = re.findall(r"pip install (.*)", text)
    assert len(installs) == 6  # torch, the other dependencies, and then the wheel
    assert all(each.startswith("--constraint /etc/shardline/constraints.txt") for each in installs)
    assert text.index("COPY constraints.txt /etc/shardline/") < text.index("FROM runtime")


def test_the_build_context_has_what_the_wheel_is_built_from():
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {Path(each).parts[0] for each in config["tool"]["setuptools"]["package-dir"].values()}
    assert {*folders, config["project"]["readme"], "pyproject.toml", "setup.py"} <= set(admitted)
    assert all((ROOT / name).exists() for name in admitted)
