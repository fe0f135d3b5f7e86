"""The CPU's answer to a CUDA graph: a step's ops, run again in one call and without the GIL."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from shardline_kernels.cpu import _native


class Recording:
    """Captures the ops that `step` issues, unrun. Any other op that touches data is an error.

    Addresses are fixed, and contents are read at each replay. The caller keeps the tensors alive.
    """

    def __init__(self, step: Callable[[], object], tokens: int = 1) -> None:
        """Every tensor of activations in `step` must have the same number of rows for each of its
        `tokens`, since a replay may leave out the last of them."""
        self._tokens = tokens
        with _ViewsOnly():  # type: ignore[no-untyped-call]
            self._ops = _native.Recording(step, tokens)

    def __call__(self, tokens: int | None = None) -> None:
        self._ops.replay(self._tokens if tokens is None else tokens)


class _ViewsOnly(TorchDispatchMode):
    """A torch op would run once, while recording, and never in a replay."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip torch's compiler imports it, which takes seconds.

    def __torch_dispatch__(
        self, op: Any, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        if not op.is_view:
            raise RuntimeError(f"a recording cannot hold {op}; a model may call only kernels")
        return op(*args, **kwargs or {})
