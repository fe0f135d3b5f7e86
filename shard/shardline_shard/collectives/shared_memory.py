"""The custom all-reduce, for ranks on one host.

The memory is a memfd, passed over an abstract Unix socket. Neither has a name in any file system,
so nothing can leak, /dev/shm's size does not matter, and it works between the containers of a pod.
"""

import array
import os
import secrets
import socket
from contextlib import ExitStack, suppress

from torch import Tensor

from shardline_kernels.cpu import SharedMemoryGroup
from shardline_shard.collectives.epoch import Epoch


class SharedMemory:
    name = "shm"
    recordable = True

    def __init__(self, fd: int, epoch: Epoch, rank: int, size: int) -> None:
        self._group = SharedMemoryGroup(fd, rank, size, epoch.timeout)
        epoch.on_end(self.close)

    def all_reduce(self, x: Tensor) -> None:
        self._group.all_reduce(x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._group.all_gather(x, out)

    def close(self) -> None:
        self._group.abort()


def form_shared_memory(epoch: Epoch, rank: int, size: int, wanted: bool) -> SharedMemory | None:
    """None, on every rank, unless all of them want it and the memory has reached them all."""
    with ExitStack() as stack:
        mailbox = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        mailbox.setblocking(False)
        mailbox.bind(address := f"\0shardline-{secrets.token_hex(16)}".encode())
        epoch.put(f"mailbox/{rank}", address)
        if rank == 0:
            # Any local process can write to a mailbox, so the real letter carries a password.
            password = secrets.token_bytes(16)
            addresses = [epoch.get(f"mailbox/{peer}") for peer in range(size)]
            with suppress(OSError):  # A peer is on another host, or a sandbox forbids memfd.
                _send_memory(mailbox, password, addresses)
            epoch.put("password", password)
        fd = _receive_memory(mailbox, epoch.get("password"))
        if fd is not None:
            stack.callback(os.close, fd)
        epoch.put(f"shares/{rank}", b"yes" if wanted and fd is not None else b"no")
        if fd is None or any(epoch.get(f"shares/{peer}") == b"no" for peer in range(size)):
            return None
        return SharedMemory(fd, epoch, rank, size)


def _send_memory(mailbox: socket.socket, password: bytes, addresses: list[bytes]) -> None:
    with os.fdopen(os.memfd_create("shardline-all-reduce"), "wb") as memory:
        memory.truncate(SharedMemoryGroup.bytes_needed(len(addresses)))
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [memory.fileno()]))]
        for address in addresses:
            mailbox.sendmsg([password], rights, 0, address)


def _receive_memory(mailbox: socket.socket, password: bytes) -> int | None:
    try:
        letter, fds, _, _ = socket.recv_fds(mailbox, len(password), 1)
    except BlockingIOError:
        return None
    return fds[0] if letter == password else None
