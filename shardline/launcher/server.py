"""Supervises a router and its shards. The router's status tells which shards are alive."""

import os
import secrets
from collections.abc import Callable
from typing import NoReturn

from shardline.errors import LaunchError
from shardline.launcher import children
from shardline.launcher.children import Child
from shardline.launcher.notices import Notice, RouterView
from shardline.launcher.supervisor import SHARD_EXIT, Supervisor
from shardline.processes import become_shard
from shardline.settings import ServeSettings, part
from shardline_protos import HEARTBEAT_SECONDS
from shardline_shard.holdings import host_file
from shardline_shard.settings import ComputeSettings, ShardSettings

# Seconds that a child has:
_ROUTER_START = 300  # to download and load the tokenizer
_STOP_GRACE = 3  # to exit, once told to and drained


class ServerSupervisor(Supervisor):
    def __init__(
        self, settings: ServeSettings, on_ready: Callable[[RouterView], None], owner: int = 0
    ) -> None:
        """With an `owner`, it stops as soon as that process is no longer its parent."""
        endpoint = settings.shard_endpoint or f"ipc://@shardline-{secrets.token_hex(8)}"
        self._settings = settings.model_copy(update={"shard_endpoint": endpoint})
        self._on_ready, self._owner = on_ready, owner
        self._time_to_dial = 3 * settings.shard_timeout
        self._router = Child("router")
        self._view: RouterView | None = None  # None while no router is serving
        self._last_view: RouterView | None = None
        self._journal = host_file("shardline-updates") if settings.allow_runtime_updates else -1
        groups = [f"g{number}" for number in range(settings.replicas)]
        shards = [Child("shard", group, rank) for group in groups for rank in range(settings.ranks)]
        super().__init__([self._router], shards)

    def _start(self, child: Child) -> None:
        if child is self._router:
            child.start(self._become_router, _ROUTER_START)
        elif self._view:
            child.start(lambda: self._become_shard(child), self._time_to_dial)

    def _hear(self, child: Child, notice: Notice) -> None:
        assert notice.view
        before, self._view = self._view, (view := notice.view)
        if before is None:
            self._meet_router(view)
        self._last_view = view
        self._router.seen(2 * self._settings.shard_timeout)
        self._router.policy.ready()

        steps = view.steps_of_ready_groups
        for group in steps.keys() & self._holdings.keys():
            self._note_serving(group, self._settings.shrink_patience)
        for shard in self._shards:
            if shard.pid in view.shard_pids:
                shard.seen(SHARD_EXIT)
            elif shard.pid in view.frozen_pids:
                shard.kill_frozen()
            if shard.pid in view.serving_pids:
                shard.policy.ready()
                if steps[shard.group] > shard.steps:
                    shard.policy.progressed()
                    self._router.policy.progressed()
                shard.steps = steps[shard.group]
        announced = self._was_ready or self._stopping
        if not announced and all(shard.group in steps for shard in self._shards):
            self._was_ready = True
            self._on_ready(view)

    def _meet_router(self, view: RouterView) -> None:
        """Any successor must listen where the first router did, and serve the same model."""
        last = self._last_view or view
        changed = any(
            last.adapter_revisions.get(n, r) != r for n, r in view.adapter_revisions.items()
        )
        # The last router may have died between finishing a reload and telling of it.
        if changed or (view.revision != last.revision and not last.reloading):
            raise LaunchError(
                f"the router had to restart, and the config of {self._settings.model} or of an "
                "adapter has changed since it first started; start again to serve the new one"
            )
        same = view.model_dump(include={"port", "http_port", "shard_endpoint", "revision"})
        self._settings = self._settings.model_copy(update=same)
        for shard in self._shards:
            shard.seen(self._time_to_dial)

    def _lose(self, child: Child) -> None:
        if child is self._router:
            self._view = None

    def _heartbeat(self) -> None:
        if self._owner and os.getppid() != self._owner:
            self._stopping = self._impatient = True
        # Only a router that is itself being heard from can vouch that a shard is missing.
        heard = self._view and self._router.unseen_for <= HEARTBEAT_SECONDS
        for child in self._children if heard else [self._router]:
            child.age()

    def _stop(self) -> None:
        """The router drains first, and until it has, dead shards are still replaced."""
        drain = self._settings.drain_timeout if self._view else 0
        if self._shut_down([self._router], self._shards if self._view else [], drain + _STOP_GRACE):
            self._shut_down(self._shards, [], _STOP_GRACE)

    def _serves_without(self, child: Child) -> bool:
        ready = self._view.steps_of_ready_groups if self._view else {}
        has_replica = self._was_ready and any(group != child.group for group in ready)
        return has_replica or super()._serves_without(child)

    def _become_router(self) -> NoReturn:
        """A fresh interpreter, since this one holds torch."""
        self._to_supervisor.set_inheritable(True)
        command = children.command("router", self._to_supervisor, os.getppid())
        environment = children.environment(self._settings)
        if self._settings.allow_runtime_updates:
            os.set_inheritable(self._journal, True)
            environment[children.JOURNAL_VARIABLE] = str(self._journal)
        elif self._last_view:
            environment["HF_HUB_OFFLINE"] = "1"  # Its files are cached, and it will need no others.
        os.execve(command[0], command, environment)

    def _become_shard(self, child: Child) -> NoReturn:
        settings = part(
            ShardSettings,
            part(ComputeSettings, self._settings),
            router=self._settings.shard_endpoint,
            shard_secret=self._settings.shard_secret,
            mesh_protected=self._settings.mesh_protected,
            group=child.group,
            rank=child.rank,
            gpu=self._shards.index(child),
            local_shards=len(self._shards),
        )
        supervision = self._supervision(child, observe=lambda _: None)
        become_shard(settings, self._settings, self._complain, supervision)
