"""Passes file descriptors between the ranks of one host.

An abstract Unix socket has no name in any file system, so nothing can leak, and it works between
the containers of a pod.
"""

import array
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.collectives.rendezvous.store import exchange

_PASSWORD_BYTES = 16


@contextmanager
def pass_around(
    epoch: Epoch, fd: int | None, topic: str = "all-reduce"
) -> Iterator[dict[int, int]]:
    """Sends `fd`, if any, to every rank. Lends the descriptors that arrived, by their sender."""
    with ExitStack() as stack:
        mailbox = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        mailbox.setblocking(False)
        mailbox.bind(address := f"\0shardline-{secrets.token_hex(16)}".encode())
        # Any local process can write to a mailbox, so a real letter carries a password.
        password = secrets.token_bytes(_PASSWORD_BYTES)
        for destination in exchange(epoch, f"{topic} mailbox", address):
            if fd is not None:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
                with suppress(OSError):  # That peer is on another host.
                    mailbox.sendmsg([password], rights, 0, destination)
        passwords = exchange(epoch, f"{topic} password", password)  # so all letters are in

        arrived = {}
        with suppress(BlockingIOError):
            for _ in range(epoch.size):
                letter, fds, _, _ = socket.recv_fds(mailbox, _PASSWORD_BYTES, 1)
                for received in fds:
                    stack.callback(os.close, received)
                    if letter in passwords:
                        arrived[passwords.index(letter)] = received
        yield arrived
