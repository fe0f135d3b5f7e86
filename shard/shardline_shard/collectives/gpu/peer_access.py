"""Which GPUs can really use each other's memory. A driver's word for it is not always true.

Finding out can crash or hang, so `peer_probe` does it in a child process, under a deadline.
"""

import fcntl
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Self

DEADLINE_SECONDS = 60

# Where the driver's version cannot be read, a verdict lasts until the next boot.
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Link:
    source: int
    target: int
    fault: str = ""  # why data does not move, if it does not
    atomics: bool = False  # whether the source's atomic operations work there, as over NVLink


@dataclass(frozen=True)
class Verdict:
    links: list[Link] = field(default_factory=list)
    lasting: bool = False  # whether asking again would give the same answer
    failure: str = ""  # why there are no links

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self | None:
        try:
            fields = json.loads(text)
            return cls(**fields | {"links": [Link(**link) for link in fields["links"]]})
        except (ValueError, TypeError, KeyError):
            return None


def visible_gpus() -> list[str]:
    """Their UUIDs, by index."""
    from torch import cuda  # not above, since the probe's process imports this module

    return [str(cuda.get_device_properties(gpu).uuid) for gpu in range(cuda.device_count())]


def peer_access(
    gpus: Sequence[str], *, afresh: bool = False, seconds: float = DEADLINE_SECONDS
) -> Verdict:
    """The cached verdict on these GPUs, or a new one. Processes that ask together share a probe."""
    deadline = time.monotonic() + seconds
    try:
        path = _cache_path(gpus)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as cache:
            waited = False
            while not _lock(cache):
                if time.monotonic() > deadline:
                    return Verdict(failure="another process's probe did not end in time")
                waited = True
                time.sleep(0.05)
            cache.seek(0)
            known = Verdict.from_json(cache.read().decode(errors="replace"))
            if known and not afresh and (known.lasting or waited):
                return known
            cache.truncate(0)
            verdict = _probe(len(gpus), deadline)
            with suppress(OSError):  # The disk is full.
                cache.write(verdict.to_json().encode())
            return verdict
    except (OSError, RuntimeError):  # The cache is read-only, or the user has no home.
        return _probe(len(gpus), deadline)


def _cache_path(gpus: Sequence[str]) -> Path:
    driver = next((file.read_text() for file in map(Path, _DRIVER_FILES) if file.exists()), "")
    key = hashlib.sha256(json.dumps([driver, *gpus]).encode()).hexdigest()[:16]
    folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(folder, "shardline", f"peer-access-{key}.json")


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _probe(gpus: int, deadline: float) -> Verdict:
    seconds = max(0, deadline - time.monotonic())
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.peer_probe", str(gpus)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            errors="replace",
        )
    except OSError as error:
        return Verdict(failure=f"the probe could not start: {error}")
    try:
        output, _ = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        # Not waited for here: a process that is stuck in the driver outlives SIGKILL.
        threading.Thread(target=child.communicate, daemon=True).start()
        return Verdict(failure=f"the probe gave no answer in {seconds:.0f} s")

    lines = output.strip().splitlines()
    if verdict := next(filter(None, map(Verdict.from_json, lines)), None):
        return verdict
    code = child.returncode
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return Verdict(failure=" ".join([f"the probe crashed ({how})", *lines[-1:]]))
