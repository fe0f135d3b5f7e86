"""The compute thread. It does one job at a time, in order: load, form a group, launch a step."""

import gc
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.interface import Alone
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.devices import open_device
from shardline_shard.devices.interface import Device
from shardline_shard.progress import Progress
from shardline_shard.runner.loading import load
from shardline_shard.runner.runner import Launched, Runner
from shardline_shard.service.step_stats import StepStats
from shardline_shard.settings import ShardSettings

_POLL_SECONDS = 1e-4


class Worker:
    def __init__(self, settings: ShardSettings, on_change: Callable[[], None]) -> None:
        self.progress, self.stats = Progress(), StepStats(settings)
        self.device: Device | None = None  # set once opened
        self.capacity: wire.Capacity | None = None  # set once loaded
        self.weights: list[str] = []
        self.padding = ""
        self.error: Exception | None = None  # set if the thread has died of it
        self.threads = 1
        self._settings = settings
        self._on_change = on_change
        self._device: Device
        self._runner: Runner
        self._in_flight: deque[Launched] = deque()
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._posted = self._done = 0
        self._thread = threading.Thread(target=self._work, name="compute", daemon=True)
        self._thread.start()
        self._post(self._open)  # here, because a driver can hang and this thread is watched

    def load(self, spec: wire.Model, rank: wire.Rank) -> None:
        self._post(partial(self._load, spec, rank))

    def form(self, epoch: Epoch, traceparent: str) -> None:
        self._post(partial(self._within, epoch, partial(self._form, epoch, traceparent)))

    def run(self, epoch: Epoch, step: wire.Step) -> None:
        self._post(partial(self._within, epoch, partial(self._run, epoch, step)))

    def leave(self, epoch: Epoch) -> None:
        epoch.end()
        self._post(self._leave)

    def ticks(self) -> int | None:
        """Grows while the thread is making progress. None if it has nothing to do."""
        if self._done == self._posted:
            return None
        return self._done + self.progress.ticks + (self.device.ticks() if self.device else 0)

    def stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0]))

    def _post(self, job: Callable[[], None]) -> None:
        self._posted += 1
        self._jobs.put(job)

    def _work(self) -> None:
        try:
            while True:
                self._jobs.get()()
                self._done += 1
        except Exception as error:
            self.stats.failure(self.progress, error)
            self.error = error
            self._on_change()

    def _within(self, epoch: Epoch, job: Callable[[], None]) -> None:
        """Losing a peer ends the epoch, not the process: the weights are worth keeping."""
        if epoch.ended or epoch.broken:
            return
        try:
            job()
        except ConnectionError as error:
            epoch.broken = str(error)
            self._on_change()

    def _open(self) -> None:
        self.device = self._device = open_device(self._settings)

    def _load(self, spec: wire.Model, rank: wire.Rank) -> None:
        self._spec, self._loaded_as = spec, rank
        self._runner = load(spec, rank, self._settings, self._device, self.progress)
        gc.freeze()  # so that no collection walks all of torch in the middle of a step
        self.weights, self.padding = self._runner.weights, self._runner.padding
        self.capacity = self._runner.capacity
        self._enter(wire.PHASE_WAITING)

    def _form(self, epoch: Epoch, traceparent: str) -> None:
        def advance(progress: float) -> None:
            epoch.check()  # NCCL's abort waits for the graphs to go, so record no more.
            self.progress.advance(progress)

        if (rank := wire.Rank(index=epoch.rank, size=epoch.size)) != self._loaded_as:
            del self._runner  # first, so that two partitions are never held
            gc.unfreeze()
            gc.collect()
            self._load(self._spec, rank)
        self.progress.enter(wire.PHASE_FORMING)
        self._runner.join(self._device.form(epoch))
        self._runner.record_ahead(advance)
        waited = self._runner.collective.read_waited()
        self._wait(epoch, self._device.fence())
        self.stats.start(self.progress, traceparent, waited(), epoch.send)
        epoch.all_reduce = self._runner.collective.name
        self._enter(wire.PHASE_SERVING)

    def _run(self, epoch: Epoch, step: wire.Step) -> None:
        """Launches a step, then sees steps out for as long as there is no other to launch."""
        self._device.use_threads(self.threads)
        self._in_flight.append(self._runner.launch(step))
        while self._in_flight:
            launched = self._in_flight[0]
            self._wait(epoch, lambda: launched.done() or not self._jobs.empty())  # noqa: B023
            if not launched.done():
                return
            self._runner.collective.check()  # Its tokens are garbage if a peer failed it.
            self._in_flight.popleft()
            if epoch.rank == 0 and not epoch.ended:
                epoch.send(wire.ToRouter(result=launched.result()))
            waited = self._runner.collective.waited
            self.stats.step(launched.step, launched.stopwatch, waited, epoch.send)

    def _wait(self, epoch: Epoch, ready: Callable[[], bool]) -> None:
        def ready_within(seconds: float) -> bool:
            for _ in range(round(seconds / _POLL_SECONDS)):
                if ready():
                    return True
                time.sleep(_POLL_SECONDS)
            self._runner.collective.check()
            return False

        epoch.wait(ready_within, "the device")

    def _leave(self) -> None:
        self._in_flight.clear()
        self._runner.join(Alone())
        # With no peer to wait for, a device that does not drain is wedged. The watchdog sees that.
        drained = self._device.fence()
        while not drained():
            time.sleep(_POLL_SECONDS)
        self._enter(wire.PHASE_WAITING)

    def _enter(self, phase: wire.Phase.ValueType) -> None:
        self.progress.enter(phase)
        self._on_change()
