"""Whole groups, as a shard makes and uses them: on real GPUs, and on fake ones to rehearse that."""

import logging
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest
import torch

from shardline_kernels import reference
from shardline_shard.collectives.rendezvous.store import exchange
from shardline_shard.settings import ShardSettings
from tests.peers import fake_cuda, fake_driver
from tests.peers.ranks import run_ranks
from tests.peers.sums import Sums
from tests.rig.faults import needs_namespaces

pytestmark = pytest.mark.triton

full = pytest.mark.full
on_gpus = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")]
DTYPE = torch.bfloat16


class Shard:
    """A rank's collectives. Ranks share a GPU where there are too few."""

    def __init__(self, rank, name="custom", fake_gpus=2):
        from shardline_shard.collectives.gpu import forming as cuda

        layout = cuda.Layout
        self.real = "DRIVER_FAULT" not in os.environ
        if self.real:
            self.device = torch.device("cuda", rank.index % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
            self.width, self.sizes = 4096, [1, 3, 4200, 200, 1]
        else:
            fake_cuda.install(rank.index % fake_gpus, fake_gpus)
            layout = partial(layout, half_bytes=1)  # so that 17 rows are too many
            self.device, self.width, self.sizes = torch.device("cpu"), 48, [1, 17]
        self.log = []
        cuda.log.setLevel(logging.INFO)
        cuda.log.addFilter(lambda record: self.log.append(record.getMessage()))
        settings = ShardSettings(
            tp=rank.size, rank=rank.index, disable_custom_all_reduce=name == "nccl"
        )
        self.collectives = cuda.CudaCollectives(
            settings, self.device, layout(rank.size, self.width, DTYPE)
        )
        self.sums = Sums(rank, self.width, DTYPE, self.device)

    def call_everything(self, collective):
        for rows in self.sizes:
            self.sums.all_reduce(collective.all_reduce, rows, in_rank_order=False)
            self.sums.reduce_and_norm(partial(collective.reduce_and_norm, reference), rows)
            self.sums.all_gather(collective.all_gather, rows, min(2 * rows, 2000))
        collective.check()

    def recorded(self, collective, rows):
        """An all-reduce that goes through a graph."""
        static = torch.zeros(rows, self.width, dtype=DTYPE, device=self.device)
        replay = partial(collective.all_reduce, static)
        if self.real:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                collective.all_reduce(static)
            replay = graph.replay

        def call(x):
            static.copy_(x)
            replay()
            x.copy_(static)

        return call


@pytest.fixture
def fake(tmp_path):
    return lambda fault="": fake_driver.environment(tmp_path, fault) | {"TRITON_INTERPRET": "1"}


def everywhere(*fake_marks):
    cases = [
        *(pytest.param(name, True, marks=on_gpus, id=f"{name}-gpu") for name in ("custom", "nccl")),
        pytest.param("custom", False, marks=fake_marks, id="custom-fake"),
        pytest.param("nccl", False, marks=full, id="nccl-fake"),
    ]
    return pytest.mark.parametrize(("name", "real"), cases)


def two_epochs(rank, name):
    shard = Shard(rank, name)
    for _ in range(2):
        collective = shard.collectives.form(epoch := rank.next_epoch())
        assert collective.name == name, shard.log
        shard.call_everything(collective)
        graphs = {rows: shard.recorded(collective, rows) for rows in shard.sizes[:3]}
        for rows in 2 * [*graphs]:  # The largest holds a call to NCCL, even in a custom group.
            shard.sums.all_reduce(graphs[rows], rows, in_rank_order=False)
        waited = collective.read_waited()
        for _ in range(100):
            torch.cuda.synchronize()
            lagging = collective.waited
        assert lagging == waited()
        exchange(epoch, "done", b"")
        epoch.end()
        del graphs
        collective.close()
    assert not [entry for entry in psutil.Process().memory_maps() if "gpu-memory" in entry.path]
    return shard.sums.bits


@everywhere()
def test_two_ranks_agree_eagerly_and_in_graphs_epoch_after_epoch(tmp_path, fake, name, real):
    first, second = run_ranks(two_epochs, 2, tmp_path, name, env=None if real else fake())
    assert first == second


def outlive_a_peer(rank, name):
    """Rank 0 dies. Rank 2, which has stood by, takes its place."""
    spare = rank.index == 2
    rank.index, rank.size = rank.index % 2, 2
    shard, epoch = Shard(rank, name), rank.next_epoch()
    if not spare:
        collective = shard.collectives.form(epoch)
        assert collective.name == name, shard.log
        step = shard.recorded(collective, 2)
        step(x := torch.ones(2, shard.width, dtype=DTYPE, device=shard.device))
        assert (x == 2).all()
        exchange(epoch, "served", b"")
        if rank.index == 0:
            os.kill(os.getpid(), signal.SIGKILL)

        def wait_for_the_dead():
            step(x)
            torch.cuda.synchronize()
            collective.check()

        threading.Timer(2, epoch.end).start()  # the router's word
        with pytest.raises(ConnectionError):
            wait_for_the_dead()
        step = None
        collective.close()

    collective = shard.collectives.form(epoch := rank.next_epoch())
    shard.call_everything(collective)
    exchange(epoch, "done", b"")
    rank.index += 2 * spare
    return collective.name


@everywhere(full)
def test_a_rank_outlives_a_killed_peer_and_joins_its_replacement(tmp_path, fake, name, real):
    names = run_ranks(outlive_a_peer, 3, tmp_path, name, env=None if real else fake())
    assert names == [None, name, name]


def form_once(rank, faulty_rank=None):
    shard = Shard(rank)
    if rank.index == faulty_rank:
        os.environ["DRIVER_FAULT"] = "no-import"
    collective = shard.collectives.form(epoch := rank.next_epoch())
    shard.call_everything(collective)
    exchange(epoch, "done", b"")
    settings = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    return {
        "name": collective.name,
        "log": shard.log,
        "nccl": fake_cuda.ProcessGroupNCCL.made,
    } | settings


@full
@pytest.mark.parametrize(
    ("fault", "faulty_rank", "words"),
    [
        ("", 1, "rank 1: cuMemImportFromShareableHandle failed with CUDA_ERROR_INVALID_VALUE"),
        ("crash", None, "rank 0: peer access is unknown, since the probe crashed (Killed)"),
    ],
)
def test_one_failure_means_nccl_for_all_and_one_line(tmp_path, fake, fault, faulty_rank, words):
    ranks = run_ranks(form_once, 2, tmp_path, faulty_rank, env=fake(fault))
    assert [rank["name"] for rank in ranks] == ["nccl", "nccl"]
    line = f"using NCCL rather than the custom all-reduce: {words}"
    assert [rank["log"] for rank in ranks] == [[line], []]
    assert not any("NCCL_HOSTID" in rank for rank in ranks)


def form_twice_on_one_gpu(rank):
    shard = Shard(rank, fake_gpus=1)
    for _ in range(2):
        collective = shard.collectives.form(epoch := rank.next_epoch())
        shard.call_everything(collective)
        exchange(epoch, "done", b"")
        collective.close()
    return {"name": collective.name, "log": shard.log, "NCCL_HOSTID": os.environ["NCCL_HOSTID"]}


@full
def test_ranks_on_one_gpu_get_one_warning_and_pose_as_different_hosts(tmp_path, fake):
    first, second = run_ranks(form_twice_on_one_gpu, 2, tmp_path, env=fake())
    (warning,) = first["log"] + second["log"]
    assert warning.startswith("more ranks than GPUs: ranks 0 and 1 share GPU-0.")
    assert first["name"] == second["name"] == "custom"
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]


@full
@needs_namespaces
def test_a_small_dev_shm_gets_one_warning_and_the_group_runs_without_nccl(tmp_path, fake):
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", script, "sh"]
    ranks = run_ranks(form_once, 2, tmp_path, env=fake(), prefix=private)
    for rank in ranks:
        assert (rank["name"], rank["nccl"], rank["NCCL_SHM_DISABLE"]) == ("custom", 0, "1")
    (warning,) = ranks[0]["log"] + ranks[1]["log"]
    for part in ("64 MiB free of 64 MiB", "1 GiB", "--shm-size=1g", "emptyDir"):
        assert part in warning


def connect_alone(rank):
    from shardline_shard.collectives.gpu import nccl

    fake_cuda.install(0, 1)
    nccl.prepare_environment(spare_dev_shm=False)
    rank.size = 2  # The other never comes.
    epoch = rank.next_epoch()
    threading.Timer(0.3, epoch.end).start()
    with pytest.raises(ConnectionError, match=r"epoch has ended|aborted"):
        nccl.Nccl(epoch, torch.device("cpu"))


@full
def test_connecting_to_an_absent_peer_ends_with_the_epoch(tmp_path):
    run_ranks(connect_alone, 1, tmp_path)


def test_the_fake_nccl_has_only_methods_that_the_real_one_has():
    assert fake_cuda.methods_unknown_to_torch() == set()


@full
def test_importing_the_collectives_leaves_cuda_alone():
    script = """
import sys, torch
before = "cuda.bindings" in sys.modules  # Some builds of torch import it themselves.
import shardline_shard.collectives.gpu.forming
assert ("cuda.bindings" in sys.modules, torch.cuda.is_initialized()) == (before, False)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
