"""What a child tells its parent, one datagram at a time."""

import os
import socket
from contextlib import suppress
from typing import Self

from pydantic import BaseModel, Field

from shardline_protos import inference_pb2 as api
from shardline_router.api.sockets import join_address
from shardline_router.settings import RouterSettings

_MAX_BYTES = 1 << 17


class RouterView(BaseModel):
    """What the supervisor and the ready line need of a router's status."""

    model: str
    host: str
    port: int
    http_port: int
    shard_endpoint: str
    shard_pids: set[int]
    steps_of_ready_groups: dict[str, int]

    @classmethod
    def of(cls, bound: RouterSettings, status: api.GetStatusResponse) -> Self:
        ready = [group for group in status.groups if group.state == api.GROUP_STATE_READY]
        return cls(
            model=status.model,
            **bound.model_dump(include={"host", "port", "http_port", "shard_endpoint"}),
            shard_pids={shard.pid for group in status.groups for shard in group.shards},
            steps_of_ready_groups={group.name: group.steps for group in ready},
        )

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def http_address(self) -> str:
        return join_address(self.host, self.http_port)


class Notice(BaseModel):
    pid: int = Field(default_factory=os.getpid)
    view: RouterView | None = None
    error: str = ""  # why the sender is about to exit


def channel() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def post(to_parent: socket.socket, notice: Notice) -> None:
    """A child never waits for its parent, which may be frozen or gone."""
    with suppress(OSError):
        to_parent.send(notice.model_dump_json().encode(), socket.MSG_DONTWAIT)


def receive(from_children: socket.socket) -> Notice | None:
    """None if every child has closed its end."""
    data = from_children.recv(_MAX_BYTES)
    return Notice.model_validate_json(data) if data else None
