"""Whatever becomes of the files at the served path, no answer comes from other weights."""

import os
import shutil
import signal

import pytest

from tests.rig.checkpoints import edit_config, edit_weights, save_llama
from tests.rig.families import save_adapter
from tests.rig.faults import FaultyServer, Unsupervised, outcome
from tests.rig.hub import Hub
from tests.rig.oracle import random_prompt
from tests.rig.processes import Process, Server, wait_for

PROMPT = random_prompt(50)
MODEL, ADAPTER = "model.safetensors", "adapter_model.safetensors"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def answer(server, **options):
    """Scoring the prompt bypasses the cache."""
    steady = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 0}
    return outcome(server.client.generate(PROMPT, **steady | options))


def tuned(path):
    """The file's bytes, were a single weight different."""
    (scratch := path.parent / "scratch").mkdir(exist_ok=True)
    shutil.copy(path, scratch)
    edit_weights(scratch, lambda tensors: tensors[max(tensors)].view(-1)[7:8].add_(3), path.name)
    return (scratch / path.name).read_bytes()


def replace(path):
    contents = tuned(path)
    path.unlink()
    path.write_bytes(contents)


def overwrite(path):
    """In place, and as `cp -p` would: with the same size and time."""
    before = path.stat()
    path.write_bytes(tuned(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def kill(server, name="g0", rank=0):
    group = server.wait_until_ready(name)
    os.kill(group.shards[rank].pid, signal.SIGKILL)
    return group.epoch


@pytest.mark.parametrize("tp", [1, 2])
def test_a_replacement_loads_the_old_bytes_of_files_that_are_replaced_or_gone(folder, tmp_path, tp):
    adapter = save_adapter(tmp_path / "adapter", folder)
    with FaultyServer(folder, "--tp", tp, "--lora", f"a={adapter}") as server:
        expected = answer(server, model="a")
        replace(folder / MODEL)
        replace(adapter / ADAPTER)
        tripwire = server.arm(60, tp - 1)
        assert (answer(server, model="a"), tripwire.exists()) == (expected, False)
        shutil.rmtree(folder)
        shutil.rmtree(adapter)
        server.wait_until_ready(after_epoch=kill(server))
        assert answer(server, model="a") == expected


@pytest.mark.parametrize("file", [MODEL, pytest.param(ADAPTER, marks=pytest.mark.full)])
def test_an_overwritten_file_is_refused_by_name_until_it_is_put_back(folder, tmp_path, file):
    adapter = save_adapter(tmp_path / "adapter", folder)
    path = (folder if file == MODEL else adapter) / file
    with Server(folder, "--replicas", 2, "--lora", f"a={adapter}") as server:
        expected, contents = answer(server, model="a"), path.read_bytes()
        overwrite(path)
        epoch = kill(server)
        server.expect(f"the weight file {path} has changed since it was first served")
        assert answer(server, model="a") == expected

        path.unlink()
        path.write_bytes(contents)
        server.wait_until_ready(after_epoch=epoch)
        kill(server, "g1")
        assert answer(server, model="a") == expected


def test_without_a_supervisor_peers_lend_their_files_and_the_router_refuses_any_others(folder):
    with Unsupervised(folder, 2) as server:
        expected = answer(server)
        replace(folder / MODEL)
        for rank in (0, 1):
            server.kill(rank)
            server.start(rank)
            server.wait_for_ranks(0, 1)
        assert answer(server) == expected

        server.kill(0)
        server.kill(1)
        with Process("shard", "--router", server.endpoint, "--group", "new") as replica:
            assert replica.wait() == 2
            assert f"{folder / MODEL} has changed" in replica.output


def test_survivors_do_not_shrink_onto_an_overwritten_file(folder):
    with Server(folder, "--tp", 2, "--shrink-after", 1) as server:
        expected, contents = answer(server), (folder / MODEL).read_bytes()
        overwrite(folder / MODEL)
        kill(server, rank=1)
        wait_for(lambda: f"{MODEL} has changed" in server.groups()["g0"].resize_error)
        (folder / MODEL).write_bytes(contents)
        assert answer(server).token_ids == expected.token_ids


@pytest.mark.full
def test_a_router_that_restarts_onto_another_config_stops_the_server(folder):
    with Server(folder) as server:
        edit_config(folder, rms_norm_eps=0.1)
        os.kill(server.client.status().router_pid, signal.SIGKILL)
        assert server.wait() == 1
        assert "has changed since it first started" in server.output


def test_once_it_serves_nothing_calls_the_hub(tmp_path):
    folder = save_llama(tmp_path / "published", max_shard_size="200KB")
    with Hub(tmp_path / "home") as hub:
        hub.publish("acme/tiny", folder)
        with Server("acme/tiny", "--tp", 2, env=hub.env) as server:
            expected, requests = answer(server), hub.requests
            hub.publish("acme/tiny", save_llama(tmp_path / "newer", spread=0.3))
            server.wait_until_ready(after_epoch=kill(server))
            os.kill(server.client.status().router_pid, signal.SIGKILL)
            assert answer(server) == expected
        assert hub.requests == requests
