"""A parent that restarts its dead children, kills the frozen ones and stops them in order.

It is also the warm spare. It imports the shard's code once and never runs any, so it stays
single-threaded, and each shard is a fork of it that need only read its weights. It also holds each
group's weight files and KV cache open, so that those outlive any shard.
"""

import gc
import importlib
import logging
import os
import select
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from shardline.errors import LaunchError
from shardline.launcher import children, notices
from shardline.launcher.children import Child
from shardline.launcher.notices import Notice
from shardline.processes import CANNOT_START, prepare_environment
from shardline_protos import HEARTBEAT_SECONDS
from shardline_protos import wire_pb2 as wire
from shardline_shard.holdings import Holdings
from shardline_shard.service.supervision import Heartbeat, Supervision

log = logging.getLogger(__name__)

SHARD_EXIT = 1.5  # seconds for a shard to exit by itself, once the router has dropped it


class Supervisor(ABC):
    def __init__(self, front: Sequence[Child], shards: Sequence[Child]) -> None:
        """`front` holds the children that need no torch, and so do not wait for it."""
        self._front, self._shards, self._children = front, shards, [*front, *shards]
        self._holdings = {shard.group: Holdings() for shard in shards}
        self._was_ready = False
        self._may_shrink_until: dict[str, float] = {}  # of each group that has served
        self._stopping = self._impatient = False
        self._inbox, self._to_supervisor = notices.channel()
        self._wakeups, self._waker = socket.socketpair()
        self._next_heartbeat = 0.0

    def run(self) -> None:
        """Returns after a requested stop. Either way, no child is left."""
        prepare_environment()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only to wake the loop
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)
        try:
            for child in self._front:
                self._start(child)
            importlib.import_module("shardline_shard.service.shard")
            gc.freeze()  # so that collections in the forks leave the shared pages alone
            while not self._stopping:
                self._turn(self._children)
            log.info("stopping; a second Ctrl-C stops at once")
            self._stop()
        finally:
            for child in self._children:
                child.signal(signal.SIGKILL)
            for child in self._children:
                if child.pid:
                    os.waitpid(child.pid, 0)

    @abstractmethod
    def _start(self, child: Child) -> None:
        """Forks the child, if its time has come."""

    @abstractmethod
    def _hear(self, child: Child, notice: Notice) -> None:
        """Takes in a notice that is not an error."""

    @abstractmethod
    def _lose(self, child: Child) -> None:
        """Forgets what a dead child has said."""

    @abstractmethod
    def _heartbeat(self) -> None:
        """Ages the children whose silence means something."""

    @abstractmethod
    def _stop(self) -> None:
        """Shuts down the children. Those that remain are killed."""

    def _serves_without(self, child: Child) -> bool:
        """Whether the rest may go on serving, if the child can never start again."""
        peers = [shard for shard in self._shards if shard.group == child.group]
        in_time = time.monotonic() < self._may_shrink_until.get(child.group, 0)
        return in_time and not all(shard.policy.crash_looping for shard in peers)

    def _note_serving(self, group: str, shrink_patience: float) -> None:
        self._may_shrink_until[group] = time.monotonic() + shrink_patience

    def _request_stop(self, number: int, _: object) -> None:
        self._impatient |= self._stopping and number == signal.SIGINT
        self._stopping = True

    def _shut_down(self, leaving: Sequence[Child], kept: Sequence[Child], seconds: float) -> bool:
        """Whether they all left in time."""
        deadline = time.monotonic() + seconds
        for child in leaving:
            child.signal(signal.SIGTERM)
        while any(child.pid for child in leaving):
            if self._impatient or time.monotonic() > deadline:
                return False
            self._turn(kept)
        return True

    def _turn(self, kept: Sequence[Child]) -> None:
        """Waits for an event or a heartbeat. Of the children that die, only the `kept` return."""
        timeout = max(0, self._next_heartbeat - time.monotonic())
        if self._wakeups in select.select([self._inbox, self._wakeups], [], [], timeout)[0]:
            self._wakeups.recv(4096)
        # A child's last notice is sent before it exits, so it is read after the exit is seen.
        codes = children.reap()
        while select.select([self._inbox], [], [], 0)[0]:
            self._read(notices.receive(self._inbox) or Notice())
        dead = [(child, codes[child.pid]) for child in self._children if child.pid in codes]
        for child, _ in dead:
            child.pid = 0
            self._lose(child)
        for child, code in dead:
            if child in kept:
                self._plan_restart(child, code)

        if (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_SECONDS
            self._heartbeat()
        for child in kept:
            if not child.pid and now >= child.start_at:
                self._start(child)

    def _read(self, notice: Notice) -> None:
        child = next((child for child in self._children if child.pid == notice.pid), None)
        if child and notice.error:
            child.error = notice.error
        elif child and notice.holdings:
            self._holdings[child.group].borrow(
                [wire.Holdings.FromString(bytes.fromhex(notice.holdings))]
            )
        elif child:
            self._hear(child, notice)

    def _complain(self, error: str) -> None:
        """For a child to call."""
        notices.post(self._to_supervisor, Notice(error=error))

    def _supervision(self, child: Child, observe: Callable[[Heartbeat], None]) -> Supervision:
        """For a shard to call, as it is born."""

        def lend(holdings: wire.Holdings) -> None:
            notices.post(self._to_supervisor, Notice(holdings=holdings.SerializeToString().hex()))

        own = self._holdings.pop(child.group)
        self._let_go()
        return Supervision(own, lend, observe, has_served=child.group in self._may_shrink_until)

    def _let_go(self) -> None:
        """For a child to call, so that it keeps nobody else's memory alive."""
        for holdings in self._holdings.values():
            holdings.close()

    def _plan_restart(self, child: Child, code: int) -> None:
        if code == 0:
            log.info("%s was asked to stop; starting another", child)
            return
        if code == CANNOT_START and not self._was_ready:
            raise LaunchError(child.error)
        cause = f"failed: {child.error}" if child.error else children.describe_exit(code)
        delay = child.policy.died()
        if child.policy.crash_looping and not self._serves_without(child):
            raise LaunchError(f"gave up restarting {child}, which {cause}")
        log.error("%s %s; restarting it %s", child, cause, f"in {delay:g} s" if delay else "now")
        child.start_at = time.monotonic() + delay
