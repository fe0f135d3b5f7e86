"""Moves every group to other weights, one at a time, or else leaves all as they were.

All shards first fetch the new files, while they serve. Then each group in turn takes no new stream,
finishes those that it has, and loads. Each keeps the other files open until the end, to go back to.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable

from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.group import Group
from shardline_router.engine import Engine

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


class RolloutError(Exception):
    """The groups have the weights that they had, unless it is a `StrandedError`."""


class StrandedError(RolloutError):
    """Some groups have the new weights, and could not go back."""


class Rollout:
    def __init__(self, engine: Engine, new: wire.Model, patience: float) -> None:
        """It waits `patience` seconds for a group that is not ready."""
        self._engine, self._membership, self._patience = engine, engine.membership, patience
        self._old, self._new = engine.membership.model, new
        self._ticket = secrets.randbits(63) + 1

    async def run(self) -> None:
        try:
            await self._until(lambda: bool(self._groups), "a group", self._patience)
            await self._fetch()
            if any(group.model.files != self._new.files for group in self._groups):
                await self._move_all()
        finally:
            self._engine.dispatcher.set_reloading(None)
            for group in self._membership.groups.values():
                group.standby = None
                if not group.members:  # Whoever comes back under its name gets the outcome.
                    group.model, group.previous = self._membership.model, None
            self._engine.act()

    @property
    def _groups(self) -> list[Group]:
        """One that has lost every shard counts for as long as streams are waiting for it."""
        groups, dispatcher = self._membership.groups.values(), self._engine.dispatcher
        return [group for group in groups if group.members or dispatcher.is_needed(group.name)]

    async def _fetch(self) -> None:
        """A download may take any time. If a shard dies meanwhile, its replacement starts anew."""
        wanted = wire.Wanted(ticket=self._ticket, model=self._new)
        # Adapters and a drafter keep their files, whatever has become of their names.
        wanted.model.files.extend(file for file in self._old.files if file.adapter)

        def answers() -> list[tuple[str, wire.Fetched]]:
            for group in self._groups:
                if group.standby is not wanted:
                    group.standby = wanted
                    self._membership.ask(group)
            return [
                (f"{member} of group {group.name}", member.report.standby)
                for group in self._groups
                for member in group.members.values()
            ]

        def is_done(fetched: wire.Fetched) -> bool:
            return fetched.ticket == self._ticket and fetched.done

        await self._until(lambda: all(is_done(fetched) for _, fetched in answers()), "the files")
        if not (each := answers()):
            raise RolloutError("every shard has gone")
        for who, fetched in each:
            if fetched.error:
                raise RolloutError(f"{who} cannot load them: {fetched.error:.1000}")
            if fetched.files != each[0][1].files:
                raise RolloutError(f"{who} found other files there than {each[0][0]} did")
        self._new.files.extend(each[0][1].files)

    async def _move_all(self) -> None:
        try:
            await self._move_to(self._new)
        except RolloutError as failure:
            try:
                await self._move_to(self._old)
            except RolloutError as worse:
                raise StrandedError(f"{failure}; and in going back, {worse}") from None
            raise
        self._membership.model = self._new

    async def _move_to(self, model: wire.Model) -> None:
        while True:
            await self._until(lambda: bool(self._groups), "a group", self._patience)
            if not (group := next((g for g in self._groups if g.model is not model), None)):
                return
            await self._move(group, model)

    async def _move(self, group: Group, model: wire.Model) -> None:
        dispatcher, name = self._engine.dispatcher, f"group {group.name}"

        def is_settled() -> bool:
            return group.ready or group not in self._groups

        dispatcher.set_reloading(group.name)
        while True:
            await self._until(is_settled, f"{name} to be ready", self._patience)
            if not group.ready:
                return  # It has been scaled away.
            if dispatcher.has_drained(group.name):
                break
            await asyncio.sleep(_POLL_SECONDS)
        log.info("%s is loading %s", name, model.source)
        self._membership.switch(group, model)
        await self._until(lambda: group.ready or bool(group.reload_error), f"{name} to load")
        if error := group.reload_error:
            await self._until(lambda: group.ready, f"{name} after {error}", self._patience)
            raise RolloutError(f"in {name}, {error}")

    async def _until(
        self, done: Callable[[], bool], what: str, seconds: float | None = None
    ) -> None:
        """With no limit where the shards' own watchdogs see that they make progress."""
        self._engine.act()
        try:
            async with asyncio.timeout(seconds):
                while not done():
                    self._engine.act()
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise RolloutError(f"waited {seconds:g} s for {what} (--recovery-timeout)") from None
