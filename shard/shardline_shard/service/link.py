"""The socket to the router. One thread owns it; any thread may send through it."""

import logging
import os
import re
import select
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from uuid import uuid4

import zmq
from google.protobuf.message import DecodeError
from zmq.utils.monitor import recv_monitor_message

from shardline_protos import wire_pb2 as wire
from shardline_protos.access import derive_keys, exposure
from shardline_shard.errors import StartError
from shardline_shard.settings import ShardSettings

log = logging.getLogger(__name__)

# A router with another secret just hangs up. So does one that dies mid-handshake, but only once.
_HUNG_UP = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_HANG_UPS_TO_REFUSE = 3
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)
_BY_NAME = re.compile(r"tcp://(?![\d.]+:)[^\[;]+")
_TURN_SECONDS = 0.1  # the least that an address family is tried for: ZeroMQ's own pause


class Link:
    """ZeroMQ resolves a name to one address family only, so the two take turns until one works."""

    def __init__(self, settings: ShardSettings, on_connect: Callable[[], None]) -> None:
        address, secret = settings.router, settings.shard_secret
        if not (secret or settings.mesh_protected) and (reason := exposure(address, "--router")):
            raise StartError(reason)
        self._address, self._on_connect = address, on_connect
        self._keys = derive_keys(secret) if secret else None
        self._hang_ups, self._said_refused, self._was_connected = 0, False, False
        self._by_name, self._ipv6 = bool(_BY_NAME.fullmatch(address)), "[" in address
        self._family_works, self._dial_failed, self._dialled_at = False, False, 0.0
        self._context = zmq.Context()
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK)
        self._poller = select.poll()  # Not ZeroMQ's, which costs more than a step's sampling.
        self._poller.register(self._bell, select.POLLIN)
        self._socket, self._failures = self._dial()

    @property
    def connected(self) -> bool:
        return bool(self._events() & _WRITABLE)

    def send(self, message: wire.ToRouter) -> None:
        self._outbox.put(message.SerializeToString())
        self.wake()

    def wake(self) -> None:
        """Makes `exchange` return."""
        os.eventfd_write(self._bell, 1)

    def exchange(self, timeout: float) -> Iterator[wire.ToShard]:
        """Waits for something to do, sends what is queued and yields what has arrived."""
        events = self._events()
        if not events & _READABLE and bool(events & _WRITABLE) == self._was_connected:
            # The socket's descriptor stirs when its events may have changed since they were read.
            self._poller.poll(1000 * max(0, timeout))
            events = self._events()
        was_connected, self._was_connected = self._was_connected, bool(events & _WRITABLE)
        if self._was_connected and not was_connected:
            self._hang_ups, self._said_refused = 0, False
            self._family_works, self._dial_failed = True, False
            while self._failures.poll(0):
                self._failures.recv_multipart()
            self._on_connect()
        elif not self._was_connected:
            self._note_failures()
            had_its_turn = time.monotonic() - self._dialled_at > _TURN_SECONDS
            if self._by_name and self._dial_failed and had_its_turn:
                self.redial()
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        self._flush()
        while self._events() & _READABLE:
            with suppress(DecodeError):
                yield wire.ToShard.FromString(self._socket.recv())

    def redial(self) -> None:
        """Drops a connection that may be dead without having closed, and resolves anew."""
        self._stop_watching()
        self._poller.unregister(self._socket)
        self._socket.close(linger=0)
        if self._by_name and not self._family_works:
            self._ipv6 = not self._ipv6
        self._socket, self._failures = self._dial()

    def close(self) -> None:
        self._flush()
        self._stop_watching()
        self._context.destroy(linger=100)

    def _events(self) -> int:
        return int(self._socket.get(zmq.EVENTS))

    def _note_failures(self) -> None:
        while self._failures.poll(0):
            event = recv_monitor_message(self._failures)["event"]
            if event == zmq.EVENT_CONNECT_RETRIED:
                self._dial_failed = True
                continue
            hung_up = event == _HUNG_UP
            self._hang_ups += hung_up
            if self._said_refused or (hung_up and self._hang_ups < _HANG_UPS_TO_REFUSE):
                continue
            self._said_refused = True
            log.warning(
                "%s (--router) refuses the handshake; if the router is there, %s. Still dialling, "
                "since a proxy whose router is not up yet does the same",
                self._address,
                "its --shard-secret is not this shard's"
                if self._keys
                else "it wants a --shard-secret, and this shard has none",
            )

    def _stop_watching(self) -> None:
        self._socket.disable_monitor()  # first, or ZeroMQ's thread blocks on the next event
        self._failures.close(linger=0)

    def _flush(self) -> None:
        while not self._outbox.empty():
            # With no connection there is no epoch, and the next report will say all that matters.
            with suppress(zmq.Again):
                self._socket.send(self._outbox.get(), zmq.DONTWAIT)

    def _dial(self) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
        """The socket, and another that tells of its failed connections and handshakes."""
        socket = self._context.socket(zmq.DEALER)
        socket.immediate = True  # queue nothing for a router that is not there
        socket.ipv6 = self._ipv6
        if self._keys:
            router, shard = self._keys
            socket.curve_serverkey = router.public
            socket.curve_publickey, socket.curve_secretkey = shard.public, shard.secret
        events = _HUNG_UP | _REFUSED | zmq.EVENT_CONNECT_RETRIED
        # The default name comes from a descriptor, which a closed socket's successor may reuse.
        failures = socket.get_monitor_socket(events, f"inproc://{uuid4()}")
        try:
            socket.connect(self._address)
        except zmq.ZMQError as error:
            raise StartError(
                f"cannot dial {self._address!r} (--router), which should look like "
                f"tcp://127.0.0.1:5560: {zmq.strerror(error.errno or 0)}"
            ) from None
        self._poller.register(socket, select.POLLIN)
        self._was_connected = self._family_works = self._dial_failed = False
        self._dialled_at = time.monotonic()
        return socket, failures
