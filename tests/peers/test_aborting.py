"""A real shard, worker and `Nccl`, over a process group whose abort takes as long as a test likes.

The watchdog counts heartbeats and not the clock, so a test runs through a minute at once.
"""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import distributed

from shardline_protos import HEARTBEAT_SECONDS
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.gpu.nccl import Nccl
from shardline_shard.collectives.interface import Alone
from shardline_shard.errors import Crash
from shardline_shard.layers.stage import Stage
from shardline_shard.service import partition, worker
from shardline_shard.service import shard as service
from shardline_shard.service.supervision import Supervision
from shardline_shard.settings import ShardSettings
from tests.rig.processes import wait_for

RANK = wire.Rank(index=0, size=2)
TIMEOUT = 6


class Gate:
    """Holds up whoever calls it, while it is shut."""

    def __init__(self):
        self.reached, self._open = threading.Event(), threading.Event()
        self.open()

    def __call__(self, *_):
        self.reached.set()
        self._open.wait()

    def shut(self):
        self._open.clear()
        self.reached.clear()

    def open(self):
        self._open.set()


class Runner:
    weights, padding, capacity, collective = (), "", wire.Capacity(pages=1), Alone()
    model, partition = SimpleNamespace(context=SimpleNamespace(stage=Stage())), RANK

    def __init__(self, launch):
        self._launch = launch

    def join(self, collective):
        self.collective.close()
        self.collective = collective

    def record_ahead(self, on_progress):
        on_progress(0)

    def launch(self, *_):
        self._launch()
        self.collective.all_reduce(torch.ones(1, 1))


class Rig:
    """Plays the router, and the shard's main loop."""

    def __init__(self, monkeypatch):
        self.gates = {name: Gate() for name in ("abort", "drain", "launch")}
        self.group = mock.Mock(abort=self.gates["abort"])
        place = torch.device("cpu")
        device = mock.Mock(place=place, ticks=lambda: 0, fence=lambda: lambda: True)
        device.form = lambda epoch: Nccl(epoch, place)
        nccl = mock.Mock(return_value=self.group)
        monkeypatch.setattr(distributed, "ProcessGroupNCCL", nccl, raising=False)
        for name in ("Stream", "stream", "device"):
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
        monkeypatch.setattr(torch.cuda, "synchronize", self.gates["drain"])
        monkeypatch.setattr(worker, "open_device", lambda _: device)
        loading = SimpleNamespace(spec=wire.Model(), finish=lambda: Runner(self.gates["launch"]))
        monkeypatch.setattr(partition, "Loading", lambda *_, **__: loading)
        monkeypatch.setattr(
            partition, "KeptCache", lambda *_: mock.Mock(join=lambda _: wire.Kept())
        )
        monkeypatch.setattr(partition, "exchange", lambda *_: [])
        monkeypatch.setattr(partition, "gc", SimpleNamespace(freeze=lambda: None))
        monkeypatch.setattr(service, "Link", mock.Mock())

        self._epoch = wire.Epoch(number=1)
        self._shard = service.Shard(ShardSettings(tp=2), Supervision())
        self.worker = self._shard._worker
        self.send(welcome=wire.Welcome(shard_timeout=TIMEOUT, rank=RANK))
        wait_for(lambda: self.worker.loaded, "the weights")
        self.form()

    def send(self, **body):
        self._shard._handle(wire.ToShard(epoch=self._epoch, **body))

    def form(self):
        self.send(form=wire.Form(rank=RANK))
        wait_for(lambda: self.worker.ticks() is None, "the group")
        assert self.worker.progress.phase == wire.PHASE_SERVING

    def lose_a_peer(self, held_by=()):
        for name in held_by:
            self.gates[name].shut()
        if "launch" in held_by:
            self.send(step=wire.Step())
            assert self.gates["launch"].reached.wait(60)
        self._epoch.number += 1
        self.send(ping=wire.Ping())
        for name in held_by:
            assert self.gates[name].reached.wait(60)

    def beat_for(self, seconds):
        for _ in range(round(seconds / HEARTBEAT_SECONDS)):
            self.send(ping=wire.Ping())
            self._shard._heartbeat()

    def open_gates(self):
        for gate in self.gates.values():
            gate.open()


@pytest.fixture
def rig(monkeypatch):
    yield (rig := Rig(monkeypatch))
    rig.open_gates()
    rig.lose_a_peer()
    wait_for(lambda: rig.worker.error or rig.worker.ticks() is None, "the worker")


delays = pytest.mark.parametrize("held_by", [["abort"], ["drain"], ["launch", "abort"]], ids=str)


@delays
def test_a_shard_outwaits_a_slow_abort_and_serves_again(rig, held_by):
    rig.lose_a_peer(held_by)
    rig.beat_for(55)
    rig.open_gates()
    rig.form()
    assert rig.worker.error is None


@delays
def test_an_abort_that_never_ends_is_named_as_the_cause_of_the_exit(rig, held_by):
    rig.lose_a_peer(held_by)
    with pytest.raises(Crash, match="stuck for 60 s while aborting NCCL"):
        rig.beat_for(65)


def test_the_usual_deadline_starts_afresh_once_the_abort_is_over(rig):
    rig.lose_a_peer(["launch", "abort"])
    rig.beat_for(30)
    rig.gates["abort"].open()
    wait_for(lambda: not rig.worker.progress.aborts, "the abort")
    rig.beat_for(TIMEOUT)
    with pytest.raises(Crash, match="stuck for 8 s while serving"):
        rig.beat_for(3)


def test_an_abort_that_fails_is_named_too(rig):
    rig.group.abort = mock.Mock(side_effect=distributed.DistBackendError("system\nerror"))
    rig.lose_a_peer()
    wait_for(lambda: rig.worker.error, "the worker to fail")
    assert repr(rig.worker.error) == "Crash('could not abort NCCL: system error')"
