"""The compute thread. It does one job at a time, in order: load, form a group, run a step."""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_kernels import cpu
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.epoch import Epoch
from shardline_shard.collectives.forming import form_collective
from shardline_shard.collectives.interface import Alone
from shardline_shard.loading import load
from shardline_shard.runner import Runner
from shardline_shard.settings import ShardSettings
from shardline_shard.vitals import Vitals

tracer = trace.get_tracer("shardline.shard")


class Worker:
    def __init__(self, settings: ShardSettings, on_change: Callable[[], None]) -> None:
        self.vitals = Vitals()
        self.capacity: wire.Capacity | None = None  # set once loaded
        self.error: Exception | None = None  # set if the thread has died of it
        self.threads = 1
        self._settings = settings
        self._on_change = on_change
        self._runner: Runner
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._posted = self._done = 0
        self._thread = threading.Thread(target=self._work, name="compute", daemon=True)
        self._thread.start()

    def load(self, spec: wire.Model) -> None:
        self._post(partial(self._load, spec))

    def form(self, epoch: Epoch) -> None:
        self._post(partial(self._within, epoch, partial(self._form, epoch)))

    def run(self, epoch: Epoch, step: wire.Step) -> None:
        self._post(partial(self._within, epoch, partial(self._run, epoch, step)))

    def leave(self, epoch: Epoch) -> None:
        epoch.end()
        self._post(self._leave)

    def pulse(self) -> int | None:
        """Grows while the thread is making progress. None if it has nothing to do."""
        if self._done == self._posted:
            return None
        return self._done + self.vitals.pulse + cpu.pulse()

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

    def _load(self, spec: wire.Model) -> None:
        self._runner = load(spec, self._settings, self.vitals)
        self.capacity = self._runner.capacity
        self._enter(wire.PHASE_WAITING)

    def _form(self, epoch: Epoch) -> None:
        self.vitals.enter(wire.PHASE_FORMING)
        collective = form_collective(epoch, self._settings)
        self._runner.join(collective)
        epoch.all_reduce = collective.name
        self._enter(wire.PHASE_SERVING)

    def _run(self, epoch: Epoch, step: wire.Step) -> None:
        cpu.set_threads(self.threads)
        with self._span(step.traceparent) if step.traceparent else nullcontext():
            result = self._runner.run(step)
        if self._settings.rank == 0:
            epoch.send(wire.ToRouter(result=result))

    def _leave(self) -> None:
        self._runner.join(Alone())
        self._enter(wire.PHASE_WAITING)

    def _span(self, traceparent: str) -> trace.Span:
        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
        attributes = {"shardline.rank": self._settings.rank}
        return tracer.start_span("shardline.shard.step", parent, attributes=attributes)

    def _enter(self, phase: wire.Phase.ValueType) -> None:
        self.vitals.enter(phase)
        self._on_change()
