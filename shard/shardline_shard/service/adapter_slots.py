"""Fills the slots of adapters that are loaded at run time, a little at a time between steps.

The router uses a slot only once every rank has reported it filled, so nothing reads it meanwhile.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from shardline_protos import wire_pb2 as wire
from shardline_shard.holdings import Holdings, duplicates
from shardline_shard.models.interface import Model
from shardline_shard.service.fetching import Fetch, Post
from shardline_shard.weights.adapters import Adapter
from shardline_shard.weights.identity import WeightFiles

_SECONDS_AT_ONCE = 0.01


class AdapterSlots:
    """Its methods run on the compute thread, to which `post` gives a job."""

    def __init__(self, holdings: Holdings, post: Post, on_change: Callable[[], None]) -> None:
        self._holdings, self._post, self._on_change = holdings, post, on_change
        self._fetches: list[Fetch | None] = []
        self._filling: dict[int, Iterator[None]] = {}  # not in the jobs, as they hold the model
        self._model: Model | None = None

    @property
    def states(self) -> list[wire.Fetched]:
        """Any thread may ask."""
        return [each.state if each else wire.Fetched() for each in self._fetches]

    def want(self, slots: Sequence[wire.Wanted]) -> None:
        self._fetches = [*self._fetches, *[None] * (len(slots) - len(self._fetches))]
        for index, earlier in enumerate(self._fetches):
            wanted = slots[index] if index < len(slots) else wire.Wanted()
            if wanted.ticket != (earlier.wanted.ticket if earlier else 0):
                self._start(index, wanted)

    def attach(self, model: Model | None) -> None:
        """To a model that has just been loaded, and so has empty slots, or to none."""
        self._model = model
        for index, earlier in enumerate(self._fetches):
            if earlier:
                if earlier.state.done and not (earlier.state.error or earlier.wanted.model.files):
                    earlier.wanted.model.files.extend(earlier.state.files)
                self._start(index, earlier.wanted)

    def _start(self, index: int, wanted: wire.Wanted) -> None:
        if earlier := self._fetches[index]:
            earlier.close()
        self._filling.pop(index, None)
        fetch = Fetch(wanted, self._holdings.adapters) if wanted.ticket else None
        self._fetches[index], work = fetch, list[Callable[[], Iterator[None]]]()
        if not (fetch and self._model):
            return
        prefix = self._model.prefix

        def examine(files: WeightFiles) -> None:
            adapter = Adapter(wanted.model.adapters[0], files.of(1), prefix)
            work.append(partial(self._fill, index, adapter, files))

        def begin() -> None:
            if work and self._fetches[index] is fetch:
                self._filling[index] = work.pop()()
            self._advance(index, fetch)

        fetch.start(True, examine, then=lambda: self._post(begin))

    def _fill(self, index: int, adapter: Adapter, files: WeightFiles) -> Iterator[None]:
        assert self._model
        yield from self._model.context.weights.fill_slot(index, adapter, self._model.ignorable)
        files.check()

    def _advance(self, index: int, fetch: Fetch) -> None:
        if self._fetches[index] is not fetch:
            return None
        until = time.monotonic() + _SECONDS_AT_ONCE
        try:
            for _ in self._filling.get(index, ()):
                if time.monotonic() > until:
                    return self._post(partial(self._advance, index, fetch))
        except Exception as error:  # If it ended the shard, it would end each replacement too.
            fetch.finish(error)
        if not fetch.state.done:
            fetch.finish()
        self._lend()
        return self._on_change()

    def _lend(self) -> None:
        """So that a replacement gets the same bytes, whatever has become of their names."""
        fetches = [*filter(None, self._fetches)]
        if not any(each.is_running for each in fetches):
            files = [file for each in fetches for file in each.holdings.weights]
            self._holdings.hold_adapters(duplicates(files))
