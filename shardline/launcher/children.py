"""How the supervisor's children are born, and how they are sure to die with it."""

import ctypes
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from pydantic import SecretStr

from shardline.launcher.restarts import RestartPolicy
from shardline.settings import ServeSettings
from shardline_protos import HEARTBEAT_SECONDS

SETTINGS_VARIABLE = "_SHARDLINE_SETTINGS"  # not arguments, which any user can read
JOURNAL_VARIABLE = "_SHARDLINE_JOURNAL"  # the descriptor of a router's journal of updates

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_prctl = ctypes.CDLL(None).prctl


@dataclass(eq=False)
class Child:
    role: str
    group: str = ""  # of a shard
    rank: int = 0
    pid: int = 0  # 0 while it is not running
    start_at: float = 0
    unseen_for: float = 0
    timeout: float = 0
    steps: int = 0  # of its group, when last seen
    error: str = ""
    policy: RestartPolicy = field(default_factory=RestartPolicy)

    def __str__(self) -> str:
        return f"rank {self.rank} of group {self.group}" if self.group else f"the {self.role}"

    def start(self, become: Callable[[], NoReturn], timeout: float) -> None:
        self.error = ""
        self.seen(timeout)
        self.pid = fork(f"shard {self.group}/{self.rank}" if self.group else self.role, become)

    def seen(self, timeout: float) -> None:
        """It is killed unless it is seen again within `timeout` seconds."""
        self.unseen_for, self.timeout = 0, timeout

    def age(self) -> None:
        self.unseen_for += HEARTBEAT_SECONDS
        if self.unseen_for > self.timeout:
            self.kill_frozen()

    def kill_frozen(self) -> None:
        if self.pid:
            self.error = self.error or "it stopped responding"
            self.signal(signal.SIGKILL)

    def signal(self, number: int) -> None:
        if self.pid:
            os.kill(self.pid, number)


def command(role: str, to_parent: socket.socket, parent: int) -> list[str]:
    module = [sys.executable, "-P", "-m", "shardline.launcher"]
    return [*module, role, str(to_parent.fileno()), str(parent)]


def environment(settings: ServeSettings) -> dict[str, str]:
    unmasked = {
        name: value.get_secret_value() for name, value in settings if isinstance(value, SecretStr)
    }
    values = settings.model_dump(mode="json") | unmasked
    return {**os.environ, SETTINGS_VARIABLE: json.dumps(values)}


def fork(name: str, become: Callable[[], NoReturn]) -> int:
    """Call it from the main thread: the death signal fires when the forking *thread* ends."""
    parent = os.getpid()
    sys.stdout.flush()
    # Until the child has shed them, the supervisor's handlers must not run in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # which ends even a frozen orphan
        _prctl(_PR_SET_NAME, name.encode())
        os.setpgid(0, 0)  # Ctrl-C goes to the supervisor alone, which stops things in order.
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It may log from outside the foreground.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if os.getppid() == parent:
            become()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def reap() -> dict[int, int]:
    """The exit codes of the newly dead, by pid. A container's PID 1 inherits orphans too."""
    codes = {}
    with suppress(ChildProcessError):
        while (dead := os.waitpid(-1, os.WNOHANG))[0]:
            codes[dead[0]] = os.waitstatus_to_exitcode(dead[1])
    return codes


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
