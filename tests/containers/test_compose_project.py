"""deploy/compose, started by Docker's own Compose through podman's API."""

import json

import pytest

from tests.containers.engine import assert_answers_as_transformers, interrupted_stream, ready_group
from tests.containers.images import ROOT, need

pytestmark = [pytest.mark.container, pytest.mark.timeout(300, func_only=True)]

ROUTER, SHARDS = "shardline-router-1", "shardline-shards-1"


@pytest.fixture
def compose(engine, image, mountable_llama, tmp_path):
    """It changes only where the image and the model come from."""
    need("docker-compose")
    ours = {"image": image, "volumes": [f"{mountable_llama}:/model:ro"]}
    override = tmp_path / "override.json"
    override.write_text(json.dumps({"services": {"router": ours, "shards": ours}}))
    files = f"--file={ROOT}/deploy/compose/compose.yaml", f"--file={override}"
    env = {"DOCKER_HOST": engine.serve_api(), "MODEL": "/model", "SHARDLINE_SHARD_SECRET": "secret"}
    return lambda *arguments: engine.run("docker-compose", *files, *arguments, env=env)


def test_the_ranks_share_memory_and_a_stream_survives_their_container(
    engine, compose, mountable_llama
):
    # The other services' images would need a registry.
    compose("up", "--detach", "--no-build", "--no-deps", "router", "shards")
    with engine.client(ROUTER) as client:
        assert [shard.all_reduce for shard in ready_group(client).shards] == ["shm", "shm"]
        assert_answers_as_transformers(client, mountable_llama)
        engine.podman("healthcheck", "run", ROUTER)  # Without systemd, podman has no timer for it.

        with interrupted_stream(client, lambda: engine.podman("kill", SHARDS)):
            engine.podman("wait", SHARDS)
            engine.podman("start", SHARDS)
        assert [shard.all_reduce for shard in ready_group(client).shards] == ["shm", "shm"]

    compose("stop")
    for container in (ROUTER, SHARDS):
        assert engine.state(container)["ExitCode"] == 0
