"""Runs probes in child processes, all at once and under one deadline."""

import json
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from pydantic_core import to_json

from shardline.doctor.facts import Failure
from shardline.doctor.privacy import redact

Chain = Sequence[Callable[[], object]]  # probes that share a child; the first to fail ends it

_ANSWER = b"\0answer "  # tells an answer from whatever a library prints
_PIPE_BYTES = 1 << 16
_LONGEST_ERROR = 400


def ask(chains: Sequence[Chain], timeout: float) -> dict[str, object]:
    """Each probe's answer as JSON data, or its failure, by the probe's name."""
    deadline = time.monotonic() + timeout
    answers: dict[str, object] = {}
    children = []
    with ExitStack() as cleanup:
        for chain in chains:
            try:
                children.append(_Child(chain, answers, timeout))
                cleanup.callback(children[-1].abandon)
            except OSError as error:
                answers[chain[0].__name__] = _failure(f"no process could be started: {error}")
        while any(child.awaited for child in children) and time.monotonic() < deadline:
            time.sleep(0.01)
            for child in children:
                child.poll()
        for child in children:
            child.fail(Failure(f"no answer in {timeout:g} s", hung=True))
    return answers


class _Child:
    """A fork, so that it has nothing to import before its probes: the doctor has no threads."""

    def __init__(self, chain: Chain, answers: dict[str, object], timeout: float) -> None:
        self.awaited = [probe.__name__ for probe in chain]
        self._answers = answers
        self._unfinished = self._last_line = b""
        self._pipe, output = os.pipe()
        os.set_blocking(self._pipe, False)
        try:
            self._pid = os.fork()
            if not self._pid:
                _answer(chain, output, timeout)
        finally:
            os.close(output)

    def poll(self) -> None:
        # Left unreaped, so that its id cannot pass to another process before it is killed.
        # Asked before reading, so that nothing written before the end is missed.
        end = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        with suppress(BlockingIOError):
            data = self._unfinished[-_PIPE_BYTES:] + os.read(self._pipe, _PIPE_BYTES)
            *lines, self._unfinished = data.split(b"\n")
            for line in filter(None, lines):
                self._hear(line)
        if end:
            exited = end.si_code == os.CLD_EXITED
            how = f"exit code {end.si_status}" if exited else signal.strsignal(end.si_status)
            words = (self._unfinished or self._last_line).decode(errors="replace")
            self.fail(_failure(f"crashed ({how}) {words}"))

    def fail(self, failure: Failure) -> None:
        if self.awaited:
            self._answers[self.awaited[0]] = failure
            self.awaited = []

    def abandon(self) -> None:
        """Never waits: a process that is stuck in a driver or a dead mount outlives SIGKILL."""
        for kill in (os.kill, os.killpg):
            with suppress(OSError):
                kill(self._pid, signal.SIGKILL)
        os.close(self._pipe)

    def _hear(self, line: bytes) -> None:
        if not line.startswith(_ANSWER):
            self._last_line = line
            return
        answer, error = json.loads(line.removeprefix(_ANSWER))
        if error:
            self.fail(_failure(error))
        elif self.awaited:
            self._answers[self.awaited.pop(0)] = answer


def _answer(chain: Chain, output: int, timeout: float) -> NoReturn:
    def send(answer: object, error: str | None = None) -> None:
        os.write(output, b"\n" + _ANSWER + to_json([answer, error]) + b"\n")

    try:
        os.setsid()  # so that the programs it starts are killed with it
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(timeout) + 5)  # in case the doctor is killed first
        # If it kept the doctor's streams, a stuck child would hang whatever reads the report.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for probe in chain:
            send(probe())
    except BaseException as error:
        send(None, f"{type(error).__name__}: {error}")
    finally:
        os._exit(0)


def _failure(error: str) -> Failure:
    return Failure(" ".join(redact(error).split())[:_LONGEST_ERROR])
