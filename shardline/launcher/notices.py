"""What a supervisor and its children tell each other, one datagram at a time."""

import os
import socket
from contextlib import suppress
from typing import Self

from pydantic import BaseModel, Field

from shardline_protos import inference_pb2 as api
from shardline_router.api.sockets import join_address
from shardline_router.settings import RouterSettings
from shardline_shard.service.supervision import Heartbeat

_MAX_BYTES = 1 << 18


class RouterView(BaseModel):
    """What the supervisor and the ready line need of a router's status."""

    model: str
    host: str
    port: int
    http_port: int
    shard_endpoint: str
    revision: str
    adapter_revisions: dict[str, str]  # of those of --lora
    reloading: bool
    shard_pids: set[int]
    serving_pids: set[int]
    frozen_pids: set[int]
    steps_of_ready_groups: dict[str, int]

    @classmethod
    def of(cls, bound: RouterSettings, status: api.GetStatusResponse) -> Self:
        ready = [group for group in status.groups if group.state == api.GROUP_STATE_READY]
        return cls(
            model=status.model,
            **bound.model_dump(include={"host", "port", "http_port", "shard_endpoint"}),
            revision=status.revision,
            adapter_revisions={
                n: r for n, r in status.adapter_revisions.items() if n in bound.lora
            },
            reloading=status.reloading,
            shard_pids={shard.pid for group in status.groups for shard in group.shards},
            serving_pids={s.pid for group in ready for s in group.shards if s.all_reduce},
            frozen_pids={r.pid for group in status.groups for r in group.missing if r.unresponsive},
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
    view: RouterView | None = None  # from a router
    heartbeat: Heartbeat | None = None  # from a shard
    holdings: str = ""  # from a shard: its `wire.Holdings`, in hexadecimal
    serving: bool = False  # from a supervisor, to its health server
    error: str = ""  # why the sender is about to exit


def channel() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def post(to: socket.socket, notice: Notice) -> None:
    """Never waits for the other end, which may be frozen or gone."""
    with suppress(OSError):
        to.send(notice.model_dump_json().encode(), socket.MSG_DONTWAIT)


def receive(inbox: socket.socket) -> Notice | None:
    """None if every sender has closed its end."""
    data = inbox.recv(_MAX_BYTES)
    return Notice.model_validate_json(data) if data else None
