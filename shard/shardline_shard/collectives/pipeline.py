"""Between pipeline stages. Each rank feeds the one that has its place in the next stage."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from torch import Tensor

from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous.epoch import Epoch


class Link(Protocol):
    """One end of it. It fails as a `Collective` does, and its methods mean the same."""

    name: str

    @property
    def waited(self) -> int: ...

    def send(self, x: Tensor) -> None: ...

    def receive(self, out: Tensor) -> None: ...

    def check(self) -> None: ...

    def close(self) -> None: ...


class Pipelined(Collective):
    """A stage's own collective, with its links to the stages on either side."""

    def __init__(self, own: Collective, epoch: Epoch, link: Callable[[Epoch], Link]) -> None:
        self.name, self.recordable, self._own = own.name, own.recordable, own
        self.reduce_and_norm = own.reduce_and_norm  # type: ignore[method-assign]
        self._links: dict[bool, Link] = {}  # by whether it sends on that
        with ExitStack() as undo:
            undo.callback(self.close)
            for pair in epoch.links():
                self._links[pair.rank == 0] = link(pair)
            undo.pop_all()
        self.link = self._links[False].name if False in self._links else ""

    @property
    def waited(self) -> int:
        return self._own.waited + self._waited_on_links

    @property
    def blocked(self) -> bool:
        return self._own.blocked

    def read_waited(self) -> Callable[[], int]:
        own, on_links = self._own.read_waited(), self._waited_on_links
        return lambda: own() + on_links

    def all_reduce(self, x: Tensor) -> None:
        self._own.all_reduce(x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._own.all_gather(x, out)

    def receive(self, out: Tensor) -> None:
        if link := self._links.get(False):
            link.receive(out)

    def send(self, x: Tensor) -> None:
        if link := self._links.get(True):
            link.send(x)

    def check(self) -> None:
        self._own.check()
        for link in self._links.values():
            link.check()

    def close(self) -> None:
        self._own.close()
        for link in self._links.values():
            link.close()

    @property
    def _waited_on_links(self) -> int:
        return sum(link.waited for link in self._links.values())
