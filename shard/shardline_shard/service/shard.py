"""A shard's main thread. It talks to the router and watches the compute thread."""

import logging
import os
import secrets
import signal
import socket
import time

from shardline_protos import HEARTBEAT_SECONDS, LOADING_PHASES, PROTOCOL_VERSION, phase_name
from shardline_protos import wire_pb2 as wire
from shardline_shard import host
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.errors import Crash, StartError
from shardline_shard.service.health import HealthServer
from shardline_shard.service.link import Link
from shardline_shard.service.supervision import Heartbeat, Supervision
from shardline_shard.service.watchdog import Watchdog
from shardline_shard.service.worker import Worker
from shardline_shard.settings import ShardSettings
from shardline_shard.weights.identity import named

log = logging.getLogger(__name__)

# The router should be first to miss a dead peer. Waits on peers are for what it cannot see.
_PEER_PATIENCE = 5
_PROGRESS_LOG_SECONDS = 2


def run_shard(settings: ShardSettings, supervision: Supervision) -> None:
    """Serves until it is asked to stop. The compute thread may outlive it, so exit the hard way."""
    if settings.rank >= settings.ranks:
        size = "--tp" if settings.ranks == settings.tp else "--tp times --pipeline-parallel-size"
        raise StartError(
            f"--rank is {settings.rank}; it must be below {size}, which is {settings.ranks}"
        )
    Shard(settings, supervision).run()


class Shard:
    def __init__(self, settings: ShardSettings, supervision: Supervision) -> None:
        self._settings, self._supervision = settings, supervision
        self._steps = 0
        self._cpus = host.cpu_pool()
        self._report = wire.Report(
            protocol=PROTOCOL_VERSION,
            instance=secrets.randbits(64),
            group=settings.group,
            rank=settings.rank,
            tp=settings.tp,
            stages=settings.pipeline_parallel_size,
            pid=os.getpid(),
            host=socket.gethostname(),
            cpu_pool=self._cpus.name,
            has_served=supervision.has_served,
        )
        port = settings.health_port
        self._health = None if port is None else HealthServer(settings.host, port)
        self._link = Link(settings, on_connect=self._note_change)
        self._worker = Worker(settings, supervision.holdings, on_change=self._note_change)
        self._watchdog = Watchdog()
        self._epoch: Epoch | None = None
        self._timeout = 5.0  # until a router gives its own
        self._silence = 0.0  # seconds since the router last spoke
        self._welcomed = self._said_waiting = self._changed = self._done = False
        self._shrink_patience = 0.0
        self._next_progress_log = 0.0

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._ask_to_leave(number))
        try:
            self._loop()
        except Exception as error:
            self._report.exit_reason = str(error) or repr(error)
            self._send_report()
            raise
        finally:
            self._link.close()

    def _loop(self) -> None:
        next_heartbeat = 0.0
        while not self._done:
            for message in self._link.exchange(next_heartbeat - time.monotonic()):
                self._handle(message)
            if self._worker.error:
                raise self._worker.error
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                self._heartbeat()
            if self._report.leaving and not (self._welcomed and self._link.connected):
                return  # There is no router to hand anything over to.
            if self._changed:
                self._changed = False
                self._send_report()

    def _handle(self, message: wire.ToShard) -> None:
        self._silence = 0
        if self._epoch and self._epoch.key != message.epoch:
            self._leave_epoch()
        match message.WhichOneof("body"):
            case "step" if self._epoch:
                self._steps += 1
                self._worker.run(self._epoch, message.step)
            case "masks" if self._epoch:
                self._epoch.masks.put(message.masks)
            case "entry" if self._epoch:
                self._epoch.receive(message.entry)
            case "form" if self._worker.loaded:
                timeout = self._timeout * _PEER_PATIENCE
                self._epoch = Epoch(
                    message.epoch,
                    message.form.rank,
                    self._link.send,
                    timeout,
                    self._worker.progress,
                )
                self._worker.form(self._epoch, message.form)
            case "ping":
                shared = self._cpus.threads(message.ping.cpu_sharers)
                self._worker.threads = self._settings.threads or shared
                if self._welcomed:
                    self._worker.want(message.ping)
            case "welcome":
                self._accept(message.welcome)
            case "shutdown":
                if reason := message.shutdown.reason:
                    raise StartError(f"the router refused this shard: {reason}")
                self._done = True

    def _accept(self, welcome: wire.Welcome) -> None:
        self._timeout, self._welcomed = welcome.shard_timeout, True
        self._shrink_patience = welcome.shrink_patience
        if self._report.HasField("model"):
            log.info("joined the router again, with its weights")
            return
        self._report.model.CopyFrom(named(welcome.model))
        log.info("loading its partition of %s", welcome.model.source)
        self._next_progress_log = time.monotonic() + _PROGRESS_LOG_SECONDS
        self._worker.load(welcome)

    def _heartbeat(self) -> None:
        self._changed = True
        self._silence += HEARTBEAT_SECONDS
        progress = self._worker.progress
        phase = phase_name(progress.phase)
        aborts = progress.aborts.copy()  # before the ticks, which grow as an abort ends
        ticks = self._worker.ticks()
        if why := self._watchdog.complaint(aborts, ticks, progress.phase, self._timeout):
            log.debug("the compute thread is at:\n%s", self._worker.stack())
            raise Crash(why)
        starting = progress.phase in (wire.PHASE_DOWNLOADING, wire.PHASE_LOADING)
        # A rank that waits for another's download of the same file has no progress of its own.
        if starting and progress.fraction and time.monotonic() >= self._next_progress_log:
            self._next_progress_log = time.monotonic() + _PROGRESS_LOG_SECONDS
            log.info("%s weights: %.0f%%", phase, 100 * progress.fraction)

        if self._silence > self._timeout:
            if self._welcomed:
                log.warning("lost the router; dialling %s until it is back", self._settings.router)
            elif not self._said_waiting:
                log.info(
                    "no router answers at %s (--router) yet; still dialling", self._settings.router
                )
            self._welcomed, self._said_waiting, self._silence = False, True, 0
            self._link.redial()  # first, so that the router ends the epoch before peers see garbage
            self._leave_epoch()

    def _leave_epoch(self) -> None:
        if self._epoch:
            self._worker.leave(self._epoch)
            self._epoch = None

    def _ask_to_leave(self, number: int) -> None:
        if self._report.leaving and number == signal.SIGINT:
            self._done = True  # A second Ctrl-C does not wait for the router.
        self._report.leaving = True
        self._note_change()

    def _note_change(self) -> None:
        self._changed = True
        self._link.wake()

    def _send_report(self) -> None:
        report, epoch, worker = self._report, self._epoch, self._worker
        report.number += 1
        report.phase, report.progress = worker.progress.phase, worker.progress.fraction
        # First, since the rest is final for the epoch by the time that this is set.
        report.all_reduce, report.broken = (epoch.all_reduce, epoch.broken) if epoch else ("", "")
        report.link = worker.collective.link
        report.has_served |= bool(report.all_reduce)
        report.cannot_resize = epoch.cannot_resize if epoch else ""
        report.blocked = bool(epoch and epoch.blocked) or worker.collective.blocked
        report.kept.CopyFrom(epoch.kept if epoch else wire.Kept())
        report.work.CopyFrom(worker.stats.work)
        if worker.device:
            report.device = str(worker.device.place)
        if loaded := worker.loaded:
            report.model.CopyFrom(loaded.model)
            report.capacity.CopyFrom(loaded.capacity)
            report.partition.CopyFrom(loaded.partition)
            report.weights[:], report.padding = loaded.weights, loaded.padding
        report.ClearField("slots")
        report.ClearField("standby")
        report.MergeFrom(worker.fetched())
        if (holdings := self._supervision.holdings.describe()) != report.holdings:
            report.holdings.CopyFrom(holdings)
            self._supervision.lend(holdings)
        self._link.send(wire.ToRouter(epoch=epoch.key if epoch else None, report=report))
        serving = bool(report.all_reduce) and not (report.broken or report.leaving)
        busy = serving and worker.ticks() is not None
        loading = not loaded or report.phase in LOADING_PHASES
        self._supervision.observe(
            Heartbeat(serving, not loading, busy, self._steps, self._timeout, self._shrink_patience)
        )
        if self._health:
            self._health.set_serving(serving)
