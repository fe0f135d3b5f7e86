"""The compute thread. It does one job at a time, in order: load, form a group, launch a step."""

import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from shardline_protos import steps_in_flight
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.collectives.pipeline import Pipelined
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.devices import open_device
from shardline_shard.devices.interface import Device
from shardline_shard.holdings import Holdings
from shardline_shard.progress import Progress
from shardline_shard.runner.drafting import Drafted
from shardline_shard.runner.runner import Launched
from shardline_shard.runner.stopwatch import Stopwatch
from shardline_shard.service.adapter_slots import AdapterSlots
from shardline_shard.service.partition import LoadedPartition
from shardline_shard.service.standby import Standby
from shardline_shard.service.step_stats import StepStats
from shardline_shard.settings import ShardSettings

_POLL_SECONDS = 1e-4


class Worker:
    def __init__(
        self, settings: ShardSettings, holdings: Holdings, on_change: Callable[[], None]
    ) -> None:
        self.progress, self.stats = Progress(), StepStats(settings)
        self.device: Device | None = None  # set once opened
        self.collective: Collective = Alone()
        self.error: Exception | None = None  # set if the thread has died of it
        self.threads = 1
        self._settings, self._on_change = settings, on_change
        self._device: Device
        self._epoch: Epoch  # of the steps in flight
        self._in_flight: deque[Launched] = deque()
        self._last_step: Stopwatch | None = None
        self._untold: Drafted | None = None  # of the step that is being launched
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._posted = self._done = 0
        self._posting = threading.Lock()
        self._tickets: list[int] = []
        self._slots = AdapterSlots(holdings, self._post_between_steps, on_change)
        dummy = settings.load_format == "dummy"
        self._standby = Standby(holdings, dummy, self._post_between_steps, on_change)
        self._partition = LoadedPartition(settings, holdings, self.progress, self._slots, on_change)
        self._thread = threading.Thread(target=self._work, name="compute", daemon=True)
        self._thread.start()
        self._post(self._open)  # here, because a driver can hang and this thread is watched

    @property
    def loaded(self) -> wire.Report | None:
        """The fields that describe its partition."""
        return self._partition.report

    def load(self, welcome: wire.Welcome) -> None:
        self._post(partial(self._load, welcome))

    def form(self, epoch: Epoch, form: wire.Form) -> None:
        self._post(partial(self._within, epoch, partial(self._form, epoch, form)))

    def want(self, ping: wire.Ping) -> None:
        """Only once it has been told what to load."""
        tickets = [each.ticket for each in (ping.standby, *ping.slots)]
        if tickets != self._tickets:
            self._tickets = tickets
            self._post_between_steps(partial(self._slots.want, ping.slots))
            self._post_between_steps(partial(self._standby.want, ping.standby))

    def fetched(self) -> wire.Report:
        """The fields that say how far it has got with that."""
        return wire.Report(slots=self._slots.states, standby=self._standby.state)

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
        with self._posting:
            self._posted += 1
            self._jobs.put(job)

    def _post_between_steps(self, job: Callable[[], None]) -> None:
        """A step leaves its result to whichever job is next, so this one sees it out."""

        def then_see_out() -> None:
            job()
            if self._in_flight:
                see_out = partial(self._see_out, self._epoch, lambda: not self._jobs.empty())
                self._within(self._epoch, see_out)

        self._post(then_see_out)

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

    def _load(self, welcome: wire.Welcome) -> None:
        self._partition.load_first(self._device, welcome)

    def _form(self, epoch: Epoch, form: wire.Form) -> None:
        def advance(progress: float) -> None:
            epoch.check()  # NCCL's abort waits for the graphs to go, so record no more.
            self.progress.advance(progress)

        if not self._partition.change(epoch, form.model if form.HasField("model") else None):
            return
        epoch.kept = self._partition.cache.join(epoch)
        self._partition.describe()
        collective, runner = self._device.form(epoch.stage()), self._partition.runner
        if epoch.place.stages:
            carried, slots = runner.model.carried, steps_in_flight(runner.capacity)
            collective = Pipelined(
                collective, epoch, lambda two: self._device.link(two, carried, slots)
            )
        self.collective = collective
        self.stats.name_stage(runner.model.context.stage)
        runner.join(collective)
        runner.record_ahead(advance)
        waited = self.collective.read_waited()
        self._wait(epoch, self._device.fence())
        self.stats.start(self.progress, form.traceparent, waited(), epoch.send)
        epoch.all_reduce = self.collective.name
        self._enter(wire.PHASE_SERVING)

    def _run(self, epoch: Epoch, step: wire.Step) -> None:
        """Launches a step, then sees steps out for as long as there is no other to launch."""
        if step.number == 1:
            self._partition.cache.start_writing(epoch)
        self._device.use_threads(self.threads)
        self._epoch = epoch
        self._untold, tell = None, partial(self._tell, epoch) if epoch.reports else None
        self._in_flight.append(
            self._partition.runner.launch(step, partial(self._await_masks, epoch), tell)
        )
        self._tell_when_done(epoch)
        self._see_out(epoch, unless=lambda: not self._jobs.empty())

    def _tell(self, epoch: Epoch, drafted: Drafted) -> None:
        """As soon as the device has them, but a GPU is first given its forward pass."""
        if drafted.done():
            self.collective.check()
            epoch.send(wire.ToRouter(drafts=drafted.message()))
        else:
            self._untold = drafted

    def _tell_when_done(self, epoch: Epoch) -> None:
        drafted, self._untold = self._untold, None
        if drafted:
            self._wait(epoch, drafted.done)
            self._tell(epoch, drafted)

    def _await_masks(self, epoch: Epoch) -> Mapping[int, bytes]:
        """The router needs the earlier steps' tokens for them. A GPU computes on meanwhile."""
        masks: dict[int, bytes] = {}

        def came_within(seconds: float) -> bool:
            with suppress(Empty):
                masks.update(epoch.masks.get(timeout=seconds).masks)
                return True
            return False

        try:
            self._see_out(epoch, unless=lambda: False)
            self._tell_when_done(epoch)
            epoch.wait(came_within, "the router's masks")
        except ConnectionError:
            if not epoch.ended:  # If it has, the step's copies must still be joined.
                raise
        return masks

    def _see_out(self, epoch: Epoch, unless: Callable[[], bool]) -> None:
        while self._in_flight:
            launched = self._in_flight[0]
            self._wait(epoch, lambda: launched.done() or unless())  # noqa: B023
            if not launched.done():
                return
            self.collective.check()  # Its tokens are garbage if a peer failed it.
            self._in_flight.popleft()
            if epoch.reports and not epoch.ended:
                result, stopwatch = launched.result(), launched.stopwatch
                result.timing.CopyFrom(stopwatch.timing(self._last_step or stopwatch))
                epoch.send(wire.ToRouter(result=result))
            self._last_step = launched.stopwatch
            waited = self.collective.waited
            self.stats.step(launched.step, launched.stopwatch, waited, epoch.send)

    def _wait(self, epoch: Epoch, ready: Callable[[], bool]) -> None:
        def ready_within(seconds: float) -> bool:
            for _ in range(round(seconds / _POLL_SECONDS)):
                if ready():
                    return True
                time.sleep(_POLL_SECONDS)
            self.collective.check()
            return False

        epoch.wait(ready_within, "the device", epoch.timeout * max(epoch.place.stages, 1))

    def _leave(self) -> None:
        self._in_flight.clear()
        self.collective = Alone()
        self._partition.runner.join(self.collective)
        # With no peer to wait for, a device that does not drain is wedged. The watchdog sees that.
        drained = self._device.fence()
        while not drained():
            time.sleep(_POLL_SECONDS)
        self._partition.cache.leave()
        self._enter(wire.PHASE_WAITING)

    def _enter(self, phase: wire.Phase.ValueType) -> None:
        self.progress.enter(phase)
        self._on_change()
