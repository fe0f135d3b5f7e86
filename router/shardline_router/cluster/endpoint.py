"""The socket that shards dial."""

import asyncio
import logging
import os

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


class ShardEndpoint:
    """Shards set no identity, so ZeroMQ makes one up for each connection."""

    def __init__(self, settings: RouterSettings) -> None:
        address, secret = settings.shard_endpoint, settings.shard_secret
        protected = secret or settings.mesh_protected
        if not protected and (reason := exposure(address, "--shard-endpoint")):
            raise StartError(reason)
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # or a send to a dead shard vanishes
        self._socket.maxmsgsize = _MAX_MESSAGE_BYTES
        self._socket.ipv6 = "[" in address
        self._gate = Gate(self._socket, secret) if secret else None
        if not secret and address.startswith("ipc://@"):
            # An abstract socket has no file, and so no permissions to keep other users out.
            self._socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise StartError(
                f"cannot listen on {address} (--shard-endpoint): {zmq.strerror(error.errno or 0)}"
            ) from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, connection: bytes, payload: bytes) -> bool:
        """Never waits. False means that the shard is gone, or has long stopped reading."""
        sent = self._socket.send_multipart([connection, payload], zmq.DONTWAIT)
        return asyncio.ensure_future(sent).exception() is None

    async def receive(self) -> tuple[bytes, wire.ToRouter]:
        while True:
            await asyncio.sleep(0)  # A message that is already here would not yield the loop.
            connection, payload, *_ = await self._socket.recv_multipart()
            try:
                return connection, wire.ToRouter.FromString(payload)
            except DecodeError:
                log.debug("dropped %d bytes of junk from the shard endpoint", len(payload))

    def close(self) -> None:
        if self._gate:
            self._gate.close()
        self._context.destroy(linger=100)
