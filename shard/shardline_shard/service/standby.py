"""Fetches the weights that a reload names, and holds the other ones open until it is over."""

from collections.abc import Callable

from shardline_protos import wire_pb2 as wire
from shardline_shard.holdings import Holdings, duplicates
from shardline_shard.service.fetching import Fetch, Post
from shardline_shard.weights.identity import WeightFiles
from shardline_shard.weights.mapping import MappedFiles


class Standby:
    """Its methods run on the compute thread, to which `post` gives a job."""

    def __init__(
        self, holdings: Holdings, dummy: bool, post: Post, on_change: Callable[[], None]
    ) -> None:
        self._holdings, self._dummy, self._post, self._on_change = holdings, dummy, post, on_change
        self._fetch: Fetch | None = None

    @property
    def state(self) -> wire.Fetched:
        """Any thread may ask."""
        return fetch.state if (fetch := self._fetch) else wire.Fetched()

    def want(self, wanted: wire.Wanted) -> None:
        if not wanted.ticket:
            self._fetch = None
            self._holdings.hold_standby([])
        elif wanted.ticket != self.state.ticket:
            self._fetch = fetch = Fetch(wanted, [*self._holdings.weights, *self._holdings.standby])

            def examine(files: WeightFiles) -> None:
                if not wanted.model.gguf_files:  # The router has read those headers.
                    MappedFiles(files.of(0))  # Finding damage now spares its group a pause.

            fetch.start(self._dummy, examine, then=lambda: self._post(lambda: self._keep(fetch)))

    def _keep(self, fetch: Fetch) -> None:
        if fetch is self._fetch and not fetch.state.done:
            found, ours = fetch.holdings.weights, self._holdings
            # A replacement may have started on the new ones. It then keeps the old, if it has them.
            if [held.file for held in found] != [held.file for held in ours.weights]:
                ours.hold_standby(duplicates(found))
            fetch.finish()
        fetch.close()
        self._on_change()
