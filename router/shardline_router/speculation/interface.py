"""What the router needs of a method of drafting. A wrong draft costs only time."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from shardline_router.request import Request


class Proposal(NamedTuple):
    """The drafts that could be had. Others decide how many of them a step verifies."""

    chances: list[float]  # that each is right, if all before it are
    token_ids: list[int] | None = None  # None if the shards make them, as the step starts
    # Set if they must first go over the tokens that their drafter has not seen: how many more the
    # sequence is likely to have, over which that work would pay.
    horizon: int | None = None


class Drafter(Protocol):
    """One sequence's. It stays in the router, so what it has learnt outlives any shard."""

    @property
    def depth(self) -> int:
        """The most drafts that one step may have."""

    def propose(self, tokens: list[int], most: int) -> Proposal:
        """For up to so many tokens after these. It may be asked again before any has come."""

    def observe(self, drafted: int, accepted: int) -> None:
        """After each step that samples for it: how the shards' drafts fared, if it had any."""

    def finish(self, tokens: list[int]) -> None:
        """The sequence has ended."""


Method = Callable[[Request], Drafter]
