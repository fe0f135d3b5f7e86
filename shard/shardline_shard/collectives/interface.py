"""What ranks do together."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from shardline_kernels import Kernels


class Collective(ABC):
    """Lasts for one epoch. Every wait on a peer is bounded, and ends when the epoch does.

    On CPU a failed call raises ConnectionError. On a GPU calls only queue work, so a failed one
    leaves garbage, and `check` raises instead.
    """

    name: str
    link = ""  # the name of what feeds its pipeline stage, if anything does
    recordable: bool  # whether a recorded step can hold its calls

    @property
    def waited(self) -> int:
        """Nanoseconds spent waiting for peers, as far as the host knows. NCCL does not tell."""
        return 0

    @property
    def blocked(self) -> bool:
        """Whether it has been waiting for a peer for a while, other than through the epoch."""
        return False

    def read_waited(self) -> Callable[[], int]:
        """The same, as of this point in the device's queue. Ask once the device is past it."""
        waited = self.waited
        return lambda: waited

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """Sums a dense `[tokens, width]` in place. Every rank gets the same bits."""

    @abstractmethod
    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """Lays each rank's dense float32 `[rows, width]` side by side in `out`."""

    def reduce_and_norm(
        self,
        kernels: Kernels,
        residual: Tensor,
        partial: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
    ) -> None:
        """`residual += all_reduce(partial)`, then `out = rms_norm(residual)`: a chance to fuse."""
        self.all_reduce(partial)
        kernels.rms_norm(residual, partial, weight, eps, out)

    def receive(self, out: Tensor) -> None:  # noqa: B027
        """Fills a dense `[tokens, width]` from the pipeline stage before, if there is one."""

    def send(self, x: Tensor) -> None:  # noqa: B027
        """To the stage after, if there is one. `x` may be overwritten at once."""

    def check(self) -> None:  # noqa: B027
        """Raises ConnectionError if any call that the device has finished had failed."""

    def close(self) -> None:  # noqa: B027
        """Lets go of its peers. Steps that were recorded with it have been dropped."""


class Alone(Collective):
    name = "none"
    recordable = True

    def all_reduce(self, x: Tensor) -> None:
        """One rank's part is already the sum."""

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        out[:, : x.shape[1]] = x  # A rank of a larger group is alone too, while it warms up.
