"""The real probe and the real cuda-bindings, over a fake libcuda."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline_shard.collectives.gpu import peer_access as module
from shardline_shard.collectives.gpu.peer_access import Link, peer_access
from tests.peers import fake_driver
from tests.rig.processes import is_alive, wait_for

GPUS = ["GPU-a", "GPU-b", "GPU-c"]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def install(fault=""):
        for name, value in fake_driver.environment(tmp_path, fault).items():
            monkeypatch.setenv(name, value)

    install()
    return install


def faults(verdict):
    assert len(verdict.links) == len(GPUS) ** 2, verdict
    return {(link.source, link.target): link.fault for link in verdict.links if link.fault}


def test_every_pair_of_sound_gpus_passes(driver):
    assert peer_access(GPUS).links == [Link(a, b, "", True) for a in range(3) for b in range(3)]


def test_a_driver_that_promises_access_but_loses_data_is_caught(driver):
    driver("lossy")
    found = faults(peer_access(GPUS))
    assert set(found) == {(a, b) for a in range(3) for b in range(3) if a != b}
    assert "did not arrive" in found[0, 1]


@pytest.mark.full
def test_a_full_gpu_spoils_only_its_own_pairs_and_only_for_now(driver):
    driver("full")
    found = faults(peer_access(GPUS))
    assert set(found) == {(0, 1), (1, 0), (1, 1), (1, 2), (2, 1)}
    assert found[0, 1] == "cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY"
    driver()
    assert faults(peer_access(GPUS)) == {}


def test_a_crash_is_named_and_not_cached(driver):
    driver("crash")
    assert peer_access(GPUS).failure == "the probe crashed (Killed)"
    driver()
    assert faults(peer_access(GPUS)) == {}


def test_a_hung_probe_is_killed_and_not_cached(driver, tmp_path):
    driver("hang")
    assert peer_access(GPUS, seconds=2).failure == "the probe gave no answer in 2 s"
    wait_for(lambda: not any(map(is_alive, fake_driver.probes(tmp_path))), "the probe to die")
    driver()
    assert faults(peer_access(GPUS)) == {}


def test_a_probe_that_cannot_be_killed_is_not_waited_for(driver, monkeypatch):
    driver("hang")
    survivors = []
    monkeypatch.setattr("subprocess.Popen.kill", lambda child: survivors.append(child))
    assert "no answer" in peer_access(GPUS, seconds=1).failure
    (child,) = survivors
    assert is_alive(child.pid)
    child.terminate()


@pytest.mark.full
def test_a_verdict_is_kept_until_the_gpus_or_the_driver_change(driver, tmp_path, monkeypatch):
    (version := tmp_path / "version").write_text("580.65")
    monkeypatch.setattr(module, "_DRIVER_FILES", [version])
    driver("one-way")
    first = peer_access(GPUS)
    assert set(faults(first)) == {(1, 0), (2, 0), (2, 1)}
    driver()
    assert peer_access(GPUS) == first
    assert faults(peer_access(GPUS[::-1])) == {}
    version.write_text("590.10")
    assert faults(peer_access(GPUS)) == {}
    assert len(fake_driver.probes(tmp_path)) == 3


def test_asking_afresh_replaces_the_cached_verdict(driver):
    driver("lossy")
    assert faults(peer_access(GPUS))
    driver()
    assert faults(peer_access(GPUS, afresh=True)) == faults(peer_access(GPUS)) == {}


@pytest.mark.parametrize(("fault", "seconds"), [("", 60), ("hang", 3)])
@pytest.mark.full
def test_ranks_that_start_together_share_one_probe(driver, tmp_path, fault, seconds):
    driver(fault)
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda _: peer_access(GPUS, seconds=seconds), range(4)))
    assert len(fake_driver.probes(tmp_path)) <= 1
    assert [bool(verdict.failure) for verdict in verdicts] == [bool(fault)] * 4


@pytest.mark.full
def test_a_damaged_or_unusable_cache_costs_only_a_probe(driver, tmp_path, monkeypatch):
    peer_access(GPUS)
    (file,) = tmp_path.glob("cache/shardline/*")
    file.write_bytes(b'{"links": \xff')
    assert faults(peer_access(GPUS)) == {}
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert faults(peer_access(GPUS)) == {}
