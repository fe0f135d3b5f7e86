"""The parent of a router and its shards. It restarts the dead, kills the frozen, stops in order.

It is also the warm spare. It imports the shard's code once and never runs any, so it stays
single-threaded, and each shard is a fork of it that need only read its weights.
"""

import gc
import importlib
import logging
import os
import secrets
import select
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from shardline.errors import LaunchError
from shardline.launcher import children, notices
from shardline.launcher.notices import Notice, RouterView
from shardline.launcher.restarts import RestartPolicy
from shardline.processes import CANNOT_START, become_shard, prepare_environment
from shardline.settings import ServeSettings, part
from shardline_protos import BEAT_SECONDS
from shardline_shard.settings import ComputeSettings, ShardSettings

log = logging.getLogger(__name__)

# Seconds that a child may go unseen by, or as, the router.
_ROUTER_START = 300  # to download and load the tokenizer
_SHARD_EXIT = 1.5  # to exit, once the router has dropped it
_STOP_GRACE = 3  # to exit, once told to and drained


@dataclass(eq=False)
class Child:
    group: str | None = None  # None for the router
    rank: int = 0
    pid: int = 0  # 0 while it is not running
    start_at: float = 0
    unseen_for: float = 0
    patience: float = 0
    steps: int = 0  # of its group, when last seen
    error: str = ""
    policy: RestartPolicy = field(default_factory=RestartPolicy)

    def __str__(self) -> str:
        return f"rank {self.rank} of group {self.group}" if self.group else "the router"

    def signal(self, number: int) -> None:
        if self.pid:
            os.kill(self.pid, number)


class Supervisor:
    def __init__(
        self, settings: ServeSettings, on_ready: Callable[[RouterView], None], owner: int = 0
    ) -> None:
        """With an `owner`, it stops as soon as that process is no longer its parent."""
        endpoint = settings.shard_endpoint or f"ipc://@shardline-{secrets.token_hex(8)}"
        self._settings = settings.model_copy(update={"shard_endpoint": endpoint})
        self._on_ready, self._owner = on_ready, owner
        self._time_to_dial = 3 * settings.shard_timeout
        self._router = Child()
        self._shards = [
            Child(f"g{group}", rank)
            for group in range(settings.replicas)
            for rank in range(settings.tp)
        ]
        self._children = [self._router, *self._shards]
        self._view: RouterView | None = None  # None while no router is serving
        self._was_ready = False
        self._stopping = self._impatient = False
        self._inbox, self._to_supervisor = notices.channel()
        self._wakeups, self._waker = socket.socketpair()
        self._next_beat = 0.0

    def run(self) -> None:
        """Returns after a requested stop. Either way, no child is left."""
        prepare_environment()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only to wake the loop
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)
        try:
            self._start(self._router)
            importlib.import_module("shardline_shard.service")  # while the router starts
            gc.freeze()  # so that collections in the forks leave the shared pages alone
            while not self._stopping:
                self._turn(self._children)
            self._stop()
        finally:
            for child in self._children:
                child.signal(signal.SIGKILL)
            for child in self._children:
                if child.pid:
                    os.waitpid(child.pid, 0)

    def _request_stop(self, number: int, _: object) -> None:
        self._impatient |= self._stopping and number == signal.SIGINT
        self._stopping = True

    def _stop(self) -> None:
        """The router drains first, and until it has, dead shards are still replaced."""
        log.info("stopping; a second Ctrl-C stops at once")
        drain = self._settings.drain_timeout if self._view else 0
        replaced = self._shards if self._view else []
        for leaving, kept, seconds in [
            ([self._router], replaced, drain),
            (self._shards, [], 0),
        ]:
            deadline = time.monotonic() + seconds + _STOP_GRACE
            for child in leaving:
                child.signal(signal.SIGTERM)
            while any(child.pid for child in leaving):
                if self._impatient or time.monotonic() > deadline:
                    return
                self._turn(kept)

    def _turn(self, kept: list[Child]) -> None:
        """Waits for one event or beat. Of the children that die, only those in `kept` return."""
        timeout = max(0, self._next_beat - time.monotonic())
        if self._wakeups in select.select([self._inbox, self._wakeups], [], [], timeout)[0]:
            self._wakeups.recv(4096)
        # A child's last notice is sent before it exits, so it is read after the exit is seen.
        exits = [
            (child, os.waitpid(child.pid, os.WNOHANG)) for child in self._children if child.pid
        ]
        while select.select([self._inbox], [], [], 0)[0]:
            self._read(notices.receive(self._inbox) or Notice())
        dead = [(child, os.waitstatus_to_exitcode(status)) for child, (pid, status) in exits if pid]
        for child, _ in dead:
            child.pid = 0
            if child is self._router:
                self._view = None
        for child, code in dead:
            if child in kept:
                self._plan_restart(child, code)

        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + BEAT_SECONDS
            self._beat()
        for child in kept:
            if not child.pid and now >= child.start_at and (self._view or child is self._router):
                self._start(child)

    def _read(self, notice: Notice) -> None:
        child = next((child for child in self._children if child.pid == notice.pid), None)
        if child and notice.view:
            self._see(notice.view)
        elif child:
            child.error = notice.error

    def _see(self, view: RouterView) -> None:
        before, self._view = self._view, view
        if before is None:  # Any successor must listen where this router does.
            bound = view.model_dump(include={"port", "http_port", "shard_endpoint"})
            self._settings = self._settings.model_copy(update=bound)
            for shard in self._shards:
                shard.unseen_for, shard.patience = 0, self._time_to_dial
        self._router.unseen_for, self._router.patience = 0, 2 * self._settings.shard_timeout
        self._router.policy.ready()

        steps = view.steps_of_ready_groups
        for shard in self._shards:
            if shard.pid not in view.shard_pids:
                continue
            shard.unseen_for, shard.patience = 0, _SHARD_EXIT
            if shard.group in steps:
                shard.policy.ready()
                if steps[shard.group] > shard.steps:
                    shard.policy.progressed()
                    self._router.policy.progressed()
                shard.steps = steps[shard.group]
        announced = self._was_ready or self._stopping
        if not announced and all(shard.group in steps for shard in self._shards):
            self._was_ready = True
            self._on_ready(view)

    def _beat(self) -> None:
        if self._owner and os.getppid() != self._owner:
            self._stopping = self._impatient = True
        # Only a router that is itself being heard from can vouch that a shard is missing.
        heard = self._view and self._router.unseen_for <= BEAT_SECONDS
        for child in self._children if heard else [self._router]:
            child.unseen_for += BEAT_SECONDS
            if child.pid and child.unseen_for > child.patience:
                child.error = child.error or "it stopped responding"
                child.signal(signal.SIGKILL)

    def _plan_restart(self, child: Child, code: int) -> None:
        if code == 0:
            log.info("%s was asked to stop; starting another", child)
            return
        if code == CANNOT_START and not self._was_ready:
            raise LaunchError(child.error)
        cause = f"failed: {child.error}" if child.error else children.describe_exit(code)
        delay, ready = child.policy.died(), self._view.steps_of_ready_groups if self._view else {}
        if child.policy.hopeless and not (self._was_ready and ready.keys() - {child.group}):
            raise LaunchError(f"gave up restarting {child}, which {cause}")
        log.error("%s %s; restarting it %s", child, cause, f"in {delay:g} s" if delay else "now")
        child.start_at = time.monotonic() + delay

    def _start(self, child: Child) -> None:
        child.error, child.unseen_for = "", 0
        if child.group is None:
            child.patience = _ROUTER_START
            child.pid = children.fork("router", self._become_router)
        else:
            child.patience = self._time_to_dial
            name = f"shard {child.group}/{child.rank}"
            child.pid = children.fork(name, lambda: self._become_shard(child))

    def _become_router(self) -> NoReturn:
        """A fresh interpreter, since this one holds torch."""
        self._to_supervisor.set_inheritable(True)
        command = children.command("router", self._to_supervisor, os.getppid())
        os.execve(command[0], command, children.environment(self._settings))

    def _become_shard(self, child: Child) -> NoReturn:
        settings = part(
            ShardSettings,
            part(ComputeSettings, self._settings),
            router=self._settings.shard_endpoint,
            shard_secret=self._settings.shard_secret,
            mesh_protected=self._settings.mesh_protected,
            group=child.group,
            rank=child.rank,
            gpu=self._shards.index(child),
            local_shards=len(self._shards),
        )
        become_shard(
            settings,
            self._settings,
            complain=lambda error: notices.post(self._to_supervisor, Notice(error=error)),
        )
