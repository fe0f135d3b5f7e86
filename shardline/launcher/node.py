"""Supervises one host's ranks of a group whose router is elsewhere. Each sends it heartbeats."""

import logging
import math
from typing import NoReturn

from shardline.launcher import notices
from shardline.launcher.children import Child
from shardline.launcher.health import become_health_server
from shardline.launcher.notices import Notice
from shardline.launcher.supervisor import SHARD_EXIT, Supervisor
from shardline.processes import become_shard
from shardline.settings import TelemetrySettings
from shardline_protos import LOADING_PATIENCE, STEPS_IN_FLIGHT, silence_limit
from shardline_shard.service.supervision import Heartbeat
from shardline_shard.settings import ShardSettings

log = logging.getLogger(__name__)

_TIMEOUT = 30  # seconds of silence from a child to which no router has given a time-out


class NodeSupervisor(Supervisor):
    def __init__(self, settings: ShardSettings, telemetry: TelemetrySettings, ranks: range) -> None:
        self._settings, self._telemetry = settings, telemetry
        self._heard: dict[Child, Heartbeat] = {}  # the last from each live rank
        self._health_inbox, self._to_health_server = notices.channel()
        front = [] if settings.health_port is None else [Child("health server")]
        super().__init__(front, [Child("shard", settings.group, rank) for rank in ranks])

    @property
    def _serving(self) -> list[Child]:
        return [child for child, last in self._heard.items() if last.serving]

    def _start(self, child: Child) -> None:
        become = self._become_shard if child.group else self._become_health_server
        child.start(lambda: become(child), _TIMEOUT)

    def _hear(self, child: Child, notice: Notice) -> None:
        if not (heartbeat := notice.heartbeat):
            child.seen(_TIMEOUT)
            child.policy.ready()
            return
        child.seen(heartbeat.timeout * (1 if heartbeat.loaded else LOADING_PATIENCE) + SHARD_EXIT)
        if heartbeat.steps > STEPS_IN_FLIGHT:  # so it has finished one
            child.policy.progressed()
        was_serving, self._heard[child] = child in self._serving, heartbeat
        if heartbeat.serving:
            child.policy.ready()
            self._note_serving(child.group, heartbeat.shrink_patience)
        if heartbeat.serving != was_serving:
            self._publish()
            self._kill_if_left_behind()

    def _lose(self, child: Child) -> None:
        self._heard.pop(child, None)
        self._publish()

    def _heartbeat(self) -> None:
        for child in self._children:
            child.age()
        self._publish()
        self._kill_if_left_behind()

    def _kill_if_left_behind(self) -> None:
        """The router soon drops a silent rank that holds up a step. Its peers then stop serving."""
        if len(self._serving) == 1:
            last = self._heard[child := self._serving[0]]
            held_up = last.busy or sum(each.loaded for each in self._heard.values()) > 1
            if held_up and child.unseen_for >= silence_limit(last.timeout):
                child.kill_frozen()

    def _stop(self) -> None:
        """A rank stays for as long as its router drains. One that freezes is still killed."""
        self._shut_down(self._shards, self._front, math.inf)

    def _publish(self) -> None:
        serving = len(self._serving) == len(self._shards) and not self._stopping
        if serving and not self._was_ready:
            self._was_ready = True
            log.info("group %s is serving", self._settings.group)
        if self._front:
            notices.post(self._to_health_server, Notice(serving=serving))

    def _become_health_server(self, _: Child) -> NoReturn:
        self._let_go()
        become_health_server(self._settings, self._health_inbox, self._to_supervisor)

    def _become_shard(self, child: Child) -> NoReturn:
        def observe(heartbeat: Heartbeat) -> None:
            notices.post(self._to_supervisor, Notice(heartbeat=heartbeat))

        own = {
            "rank": child.rank,
            "gpu": self._shards.index(child),
            "local_shards": max(len(self._shards), self._settings.local_shards),
            "health_port": None,
        }
        settings, supervision = (
            self._settings.model_copy(update=own),
            self._supervision(child, observe),
        )
        become_shard(settings, self._telemetry, self._complain, supervision)
