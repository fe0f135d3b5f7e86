"""What ranks do together."""

from typing import Protocol

from torch import Tensor


class Collective(Protocol):
    """Lasts for one epoch. Every wait is bounded, and ends in ConnectionError if the epoch does."""

    name: str
    recordable: bool  # whether its calls are kernels, which a recorded step can hold

    def all_reduce(self, x: Tensor) -> None:
        """Sums in place and in rank order, so that a token's bits do not depend on its batch."""

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """Lays each rank's `[rows, width]` side by side in `[rows, ranks * width]`."""

    def close(self) -> None:
        """Lets go of its peers, without waiting for them."""


class Alone:
    name = "none"
    recordable = True

    def all_reduce(self, x: Tensor) -> None:
        """One rank's part is already the sum."""

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def close(self) -> None:
        """There are no peers."""
