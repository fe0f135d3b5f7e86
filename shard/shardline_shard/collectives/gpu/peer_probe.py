"""The peer-access probe's process: `python -m` this with a count of GPUs, and it prints a verdict.

It does what ranks do, and what befalls them. A second process creates memory on each GPU, this one
maps all of it on each GPU, the creator exits, and then data goes both ways between every pair.
"""

import os
import signal
import socket
import sys
from itertools import product
from typing import NoReturn

from cuda.bindings import driver

from shardline_shard.collectives.gpu.peer_access import DEADLINE_SECONDS, Link, Verdict
from shardline_shard.collectives.gpu.peer_memory import DriverError, PeerMemory, call

_REGION_BYTES = 2 << 20
_SAMPLE_BYTES = 1 << 16
_ATOMICS = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED


def probe(gpus: int) -> Verdict:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not (creator := os.fork()):  # before the driver starts, since it does not survive a fork
        ours.close()
        _create(gpus, theirs)
    theirs.close()

    pairs = list(product(range(gpus), repeat=2))
    regions = [socket.recv_fds(ours, 1000, 1)[:2] for _ in range(gpus)]
    windows: dict[int, PeerMemory] = {}
    errors = {}  # These may pass: a GPU is full, say.
    unconnected = set()
    for source, target in pairs:
        try:
            if source not in windows:
                windows[source] = PeerMemory(source, gpus, _REGION_BYTES)
            complaint, fds = regions[target]
            if not fds:
                raise DriverError(complaint.decode() or "the process that creates memory crashed")
            if source == target or call(driver.cuDeviceCanAccessPeer, source, target):
                windows[source].attach(target, fds[0])
            else:
                unconnected.add((source, target))
        except DriverError as error:
            errors[source, target] = str(error)
    for _, fds in regions:
        for fd in fds:
            os.close(fd)
    ours.close()
    os.waitpid(creator, 0)

    def link(source: int, target: int) -> Link:
        needed = [(source, target), (source, source), (target, target)]
        if failures := [errors[pair] for pair in needed if pair in errors]:
            return Link(source, target, fault=failures[0])
        if (source, target) in unconnected:
            return Link(source, target, fault="the driver reports no peer access")
        if not _carries_data(windows, source, target):
            return Link(source, target, fault="data sent between them did not arrive")
        atomics = source == target or call(driver.cuDeviceGetP2PAttribute, _ATOMICS, source, target)
        return Link(source, target, atomics=bool(atomics))

    return Verdict([link(*pair) for pair in pairs], lasting=not errors)


def _create(gpus: int, prober: socket.socket) -> NoReturn:
    try:
        signal.alarm(2 * DEADLINE_SECONDS)
        # If this process kept the pipes, whoever reads them would miss the prober's end.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for gpu in range(gpus):
            try:
                socket.send_fds(prober, [b"memory"], [PeerMemory(gpu, 1, _REGION_BYTES).create(0)])
            except DriverError as error:
                prober.send(str(error).encode())
        prober.recv(1)  # returns when the prober hangs up
    finally:
        os._exit(0)


def _carries_data(windows: dict[int, PeerMemory], source: int, target: int) -> bool:
    """The source writes to the target and reads from it. The host touches only each GPU's own."""
    near, far = windows[source], windows[target]
    local = near.start_of(source) + _SAMPLE_BYTES  # clear of the others, if the GPUs are one
    remote, at_target = near.start_of(target), far.start_of(target)
    written, read = os.urandom(_SAMPLE_BYTES), os.urandom(_SAMPLE_BYTES)
    arrived, fetched = bytearray(_SAMPLE_BYTES), bytearray(_SAMPLE_BYTES)

    near.run(driver.cuMemcpyHtoD, local, written, _SAMPLE_BYTES)
    near.run(driver.cuMemcpyDtoD, remote, local, _SAMPLE_BYTES)
    far.run(driver.cuMemcpyDtoH, arrived, at_target, _SAMPLE_BYTES)

    far.run(driver.cuMemcpyHtoD, at_target, read, _SAMPLE_BYTES)
    near.run(driver.cuMemcpyDtoD, local, remote, _SAMPLE_BYTES)
    near.run(driver.cuMemcpyDtoH, fetched, local, _SAMPLE_BYTES)
    return arrived == written and fetched == read


if __name__ == "__main__":
    signal.alarm(2 * DEADLINE_SECONDS)  # in case whoever started it is killed first
    print(probe(int(sys.argv[1])).to_json())
