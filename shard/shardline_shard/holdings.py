"""The files that a shard holds open: its weights, and the host memory of its KV cache.

Its supervisor and the machine's other shards hold them too. So a replacement gets the same bytes
and the same cache, whatever has become of their names. Nothing needs cleaning up: a file with no
name goes when its last holder does.
"""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shardline_protos import wire_pb2 as wire
from shardline_shard import host


def describe(fd: int) -> wire.OpenFile:
    status = os.fstat(fd)
    return wire.OpenFile(fd=fd, device=status.st_dev, inode=status.st_ino)


def host_file(name: str) -> int:
    """It is in no file system, so it cannot leak, and /dev/shm's size does not matter."""
    with suppress(OSError):
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:  # A sandbox forbids memfd.
        return os.dup(file.fileno())


def duplicates(files: Iterable[wire.OpenFile]) -> list[wire.OpenFile]:
    """The same files, under descriptors of their own."""
    copies = [wire.OpenFile.FromString(file.SerializeToString()) for file in files]
    for copy in copies:
        copy.fd = os.dup(copy.fd)
    return copies


def same_file(one: wire.OpenFile, other: wire.OpenFile) -> bool:
    return (one.device, one.inode) == (other.device, other.inode)


def path_of(file: wire.OpenFile, pid: int | str = "self") -> Path:
    return Path(f"/proc/{pid}/fd/{file.fd}")


class Holdings:
    def __init__(self) -> None:
        self.weights: list[wire.OpenFile] = []
        self.standby: list[wire.OpenFile] = []  # the other weights, during a reload
        self.adapters: list[wire.OpenFile] = []  # of those that were loaded at run time
        self.memory: wire.OpenFile | None = None
        self._machine = host.boot_id()

    def describe(self) -> wire.Holdings:
        return wire.Holdings(
            machine=self._machine,
            pid=os.getpid(),
            weights=self.weights,
            memory=self.memory,
            adapters=self.adapters,
            standby=self.standby,
        )

    @property
    def memory_bytes(self) -> int:
        """How much of the host's memory the cache has already taken."""
        return os.fstat(self.memory.fd).st_blocks * 512 if self.memory else 0

    def hold_weights(self, files: list[wire.OpenFile]) -> None:
        earlier, self.weights = self.weights, files
        _close(file for file in earlier if all(file.fd != kept.fd for kept in files))

    def hold_standby(self, files: list[wire.OpenFile]) -> None:
        earlier, self.standby = self.standby, files
        _close(earlier)

    def prefer(self, files: Iterable[wire.WeightFile]) -> None:
        """Exchanges its weights and its standby, if that is what has these files."""
        if self.standby and [held.file for held in self.standby] == [*files]:
            self.weights, self.standby = self.standby, self.weights

    def hold_adapters(self, files: list[wire.OpenFile]) -> None:
        earlier, self.adapters = self.adapters, files
        _close(earlier)

    def hold_memory(self, memory: wire.OpenFile | None) -> None:
        earlier, self.memory = self.memory, memory
        _close([earlier] if earlier else [])

    def borrow(self, lenders: Iterable[wire.Holdings]) -> None:
        """Opens what the first lenders that can be reached hold, in place of what it has."""
        weights: list[wire.OpenFile] = []
        memory: list[wire.OpenFile] = []
        adapters: list[wire.OpenFile] = []
        for lender in lenders:
            if not weights and (weights := _open_all(lender.pid, lender.weights, os.O_RDONLY)):
                self.hold_standby(_open_all(lender.pid, lender.standby, os.O_RDONLY))
            adapters = adapters or _open_all(lender.pid, lender.adapters, os.O_RDONLY)
            if lender.HasField("memory"):
                memory = memory or _open_all(lender.pid, [lender.memory], os.O_RDWR)
        if weights:
            self.hold_weights(weights)
        if adapters:
            self.hold_adapters(adapters)
        if memory:
            self.hold_memory(*memory)

    def close(self) -> None:
        self.hold_weights([])
        self.hold_standby([])
        self.hold_adapters([])
        self.hold_memory(None)


def _open_all(pid: int, files: Iterable[wire.OpenFile], flags: int) -> list[wire.OpenFile]:
    """None of them, if that process has gone, is another user's or is in another container."""
    opened: list[wire.OpenFile] = []
    with suppress(OSError):
        for file in files:
            # O_PATH, since by now the number could be that of something that must not be opened.
            found = describe(os.open(path_of(file, pid), os.O_PATH))
            try:
                if not same_file(found, file):
                    raise FileNotFoundError
                opened.append(own := describe(os.open(path_of(found), flags)))
            finally:
                os.close(found.fd)
            own.file.CopyFrom(file.file)
            own.version = file.version
        return opened
    _close(opened)
    return []


def _close(files: Iterable[wire.OpenFile]) -> None:
    for file in files:
        os.close(file.fd)
