"""Answers probes for a supervisor, which forks and so cannot have gRPC's threads itself."""

import os
import select
import signal
import socket
from typing import NoReturn

from shardline.launcher.notices import Notice, post, receive
from shardline.processes import CANNOT_START
from shardline_protos import HEARTBEAT_SECONDS
from shardline_shard.errors import StartError
from shardline_shard.service.health import HealthServer
from shardline_shard.settings import ShardSettings

# Seconds that the supervisor may be silent.
_IMPORT_TIMEOUT = 600  # It says nothing until it has imported torch, perhaps from a cold disk.
_TIMEOUT = 10


def become_health_server(
    settings: ShardSettings, inbox: socket.socket, to_supervisor: socket.socket
) -> NoReturn:
    assert settings.health_port is not None
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It answers until the last rank has left.
    try:
        health = HealthServer(settings.host, settings.health_port)
    except StartError as error:
        post(to_supervisor, Notice(error=str(error)))
        os._exit(CANNOT_START)
    serving, time_left = False, float(_IMPORT_TIMEOUT)
    while True:
        post(to_supervisor, Notice())
        if select.select([inbox], [], [], HEARTBEAT_SECONDS)[0] and (notice := receive(inbox)):
            serving, time_left = notice.serving, _TIMEOUT
        else:
            time_left -= HEARTBEAT_SECONDS
        health.set_alive(time_left > 0)
        health.set_serving(serving and time_left > 0)
