"""The socket that shards dial."""

import asyncio
import errno
import logging
import os
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio
from google.protobuf.message import DecodeError

from shardline_protos import wire_pb2 as wire
from shardline_protos.access import exposure
from shardline_router.cluster.gate import Gate
from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 64 << 20
# As plain integers, since arithmetic on flags is slow.
_NOW, _AND_MORE, _READABLE = map(int, (zmq.DONTWAIT, zmq.DONTWAIT | zmq.SNDMORE, zmq.POLLIN))


class ShardEndpoint:
    """Shards set no identity, so ZeroMQ makes one up for each connection."""

    def __init__(self, settings: RouterSettings) -> None:
        address, secret = settings.shard_endpoint, settings.shard_secret
        protected = secret or settings.mesh_protected
        if not protected and (reason := exposure(address, "--shard-endpoint")):
            raise StartError(reason)
        self._context = zmq.asyncio.Context()
        # A plain socket: an asyncio one makes a future, and polls, for each frame.
        self._socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER, zmq.Socket)  # type: ignore
        self._stirred = asyncio.Event()
        self._socket.router_mandatory = True  # or a send to a dead shard vanishes
        self._socket.maxmsgsize = _MAX_MESSAGE_BYTES
        self._gate = Gate(self._context, self._socket, secret) if secret else None
        if not secret and address.startswith("ipc://@"):
            # An abstract socket has no file, and so no permissions to keep other users out.
            self._socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        try:
            self._bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise StartError(
                f"cannot listen on {address} (--shard-endpoint): {zmq.strerror(error.errno or 0)}"
            ) from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, connection: bytes, payload: bytes) -> bool:
        """Never waits. False means that the shard is gone, or has long stopped reading."""
        self._stirred.set()  # Any call on the socket may swallow the signal of an arrival.
        try:
            self._socket.send(connection, _AND_MORE)
            self._socket.send(payload, _NOW)
        except zmq.ZMQError:
            return False
        return True

    async def messages(self) -> AsyncIterator[tuple[bytes, wire.ToRouter]]:
        loop, signal = asyncio.get_running_loop(), self._socket.fileno()
        loop.add_reader(signal, self._stirred.set)
        try:
            while True:
                self._stirred.clear()
                if not int(self._socket.get(zmq.EVENTS)) & _READABLE:
                    await self._stirred.wait()
                    continue
                connection, payload, *_ = self._socket.recv_multipart(_NOW)
                try:
                    yield connection, wire.ToRouter.FromString(payload)
                except DecodeError:
                    log.debug("dropped %d bytes of junk from the shard endpoint", len(payload))
                await asyncio.sleep(0)  # A message that is already here would not yield the loop.
        finally:
            loop.remove_reader(signal)

    def close(self) -> None:
        if self._gate:
            self._gate.close()
        self._context.destroy(linger=100)

    def _bind(self, address: str) -> None:
        # Given `*`, ZeroMQ serves both families, or IPv4 if the kernel has no other.
        address = address.replace("tcp://[::]:", "tcp://*:")
        self._socket.ipv6 = "[" in address or address.startswith("tcp://*:")
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            if self._socket.ipv6 or error.errno not in (errno.ENODEV, errno.EADDRNOTAVAIL):
                raise
            self._socket.ipv6 = True  # The name, or the interface, has no IPv4 address here.
            self._socket.bind(address)
