"""Fetches the weights that the router wants ready, on a thread, while the shard goes on serving."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.rendezvous import background
from shardline_shard.errors import StartError
from shardline_shard.holdings import Holdings, duplicates
from shardline_shard.weights.identity import WeightFiles

Post = Callable[[Callable[[], None]], None]


class Fetch:
    """It holds the files open until it is closed."""

    def __init__(self, wanted: wire.Wanted, at_hand: Sequence[wire.OpenFile] = ()) -> None:
        """It takes those that are `at_hand` in preference to any that now have their names."""
        self.wanted, self.holdings = wanted, Holdings()
        self.state = wire.Fetched(ticket=wanted.ticket)  # replaced whole, for another thread
        found = (next((f for f in at_hand if f.file == file), None) for file in wanted.model.files)
        self.holdings.hold_weights(duplicates(filter(None, found)))
        self._job: Future[None] = Future()
        self._job.set_result(None)

    @property
    def is_running(self) -> bool:
        return not self._job.done()

    def start(
        self, without_base: bool, examine: Callable[[WeightFiles], None], then: Callable[[], None]
    ) -> None:
        """Both are called on its thread. `examine` may refuse the files."""

        def fetch() -> None:
            try:
                files = WeightFiles(self.wanted.model, self.holdings, without_base, lambda _: None)
                files.open()
                examine(files)
            except Exception as error:
                self.finish(error)

        self._job = background.start(fetch)
        self._job.add_done_callback(lambda _: then())

    def finish(self, error: Exception | None = None) -> None:
        said = str(error) if isinstance(error, StartError) else repr(error) if error else ""
        files = [held.file for held in self.holdings.weights]
        text = said.encode(errors="replace").decode()
        self.state = wire.Fetched(ticket=self.wanted.ticket, files=files, error=text, done=True)

    def close(self) -> None:
        self._job.add_done_callback(lambda _: self.holdings.close())
