"""The router's side of a process that tries grammars out.

Length says little of a grammar's cost: a line can ask for gigabytes, or overflow the stack.
Nothing can stop llguidance on a thread, so the router compiles only what has been seen to be cheap.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from typing import Any, NamedTuple

from shardline_router.text.constraints import Unenforceable

MAX_MEMORY = 512 << 20
_SECONDS_SILENT = 60


class Prepared(NamedTuple):
    grammar: str  # as llguidance takes it
    size: int  # in bytes, once it is compiled


class Sandbox:
    def __init__(self, vocabulary: tuple[str, int, int]) -> None:
        """`vocabulary` is the arguments of an LLTokenizer. The process starts when it is needed."""
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def prepare(self, grammar: str, seconds: float) -> Prepared | None:
        """None if it needs more of a core's time, or too much memory."""
        with self._lock:
            try:
                answer = self._ask(grammar, seconds)
            except OSError:  # It may have been killed since the last time.
                answer = self._ask(grammar, seconds)
        if "error" in answer:
            raise Unenforceable(answer["error"])
        return Prepared(**answer) if answer else None

    def _ask(self, grammar: str, seconds: float) -> dict[str, Any]:
        process, self._process = self._process or _Process(self._vocabulary), None
        try:
            process.send([grammar, seconds])
            answer = process.receive()
        except OSError:
            process.close()
            raise
        self._process = process
        return answer


class _Process:
    """It ends when its socket closes, so it cannot outlive the router."""

    def __init__(self, vocabulary: object) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.trial"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,  # where Rust reports each fork that dies
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.close = weakref.finalize(self, _end, child, self._socket)
        self._socket.settimeout(_SECONDS_SILENT)
        self.send(vocabulary)

    def send(self, message: object) -> None:
        self._socket.sendall(f"{json.dumps(message)}\n".encode())

    def receive(self) -> dict[str, Any]:
        with self._socket.makefile("rb") as lines:
            if not (line := lines.readline()).endswith(b"\n"):
                raise ConnectionError("it has exited")
        return dict(json.loads(line))


def _end(child: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    child.kill()
    child.wait()
