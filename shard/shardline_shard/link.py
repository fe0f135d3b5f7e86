"""The socket to the router. One thread owns it; any thread may send through it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

import zmq
from google.protobuf.message import DecodeError

from shardline_protos import wire_pb2 as wire
from shardline_shard.errors import StartError


class Link:
    def __init__(self, address: str, on_connect: Callable[[], None]) -> None:
        self._address, self._on_connect = address, on_connect
        self._context = zmq.Context()
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK)
        self._socket = self._dial()

    @property
    def connected(self) -> bool:
        return bool(self._socket.poll(0, zmq.POLLOUT))

    def send(self, message: wire.ToRouter) -> None:
        self._outbox.put(message.SerializeToString())
        self.wake()

    def wake(self) -> None:
        """Makes `exchange` return."""
        os.eventfd_write(self._bell, 1)

    def exchange(self, timeout: float) -> Iterator[wire.ToShard]:
        """Waits for something to do, sends what is queued and yields what has arrived."""
        dialling = [] if self.connected else [self._socket]
        if zmq.select([self._socket, self._bell], dialling, [], max(0, timeout))[1]:
            self._on_connect()
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        self._flush()
        while self._socket.poll(0):
            with suppress(DecodeError):
                yield wire.ToShard.FromString(self._socket.recv())

    def redial(self) -> None:
        """Drops a connection that may be dead without having closed, and resolves anew."""
        self._socket.close(linger=0)
        self._socket = self._dial()

    def close(self) -> None:
        self._flush()
        self._context.destroy(linger=100)

    def _flush(self) -> None:
        while not self._outbox.empty():
            # With no connection there is no epoch, and the next report will say all that matters.
            with suppress(zmq.Again):
                self._socket.send(self._outbox.get(), zmq.DONTWAIT)

    def _dial(self) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.immediate = True  # queue nothing for a router that is not there
        socket.ipv6 = "[" in self._address
        try:
            socket.connect(self._address)
        except zmq.ZMQError as error:
            raise StartError(
                f"cannot dial {self._address!r} (--router), which should look like "
                f"tcp://127.0.0.1:5560: {zmq.strerror(error.errno or 0)}"
            ) from None
        return socket
