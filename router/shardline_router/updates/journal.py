"""Keeps a router's updates for its successor, in a file that its supervisor holds open."""

import os
from contextlib import suppress

from google.protobuf.message import DecodeError

from shardline_protos import wire_pb2 as wire
from shardline_router.settings import RouterSettings


class Journal:
    def __init__(self, fd: int | None) -> None:
        """A router that nothing of ours supervises has none."""
        self._fd, self.updates = fd, wire.Updates()
        if fd is not None:
            with suppress(DecodeError):  # Its predecessor died as it wrote.
                self.updates = wire.Updates.FromString(os.pread(fd, os.fstat(fd).st_size, 0))

    def resumed(self, settings: RouterSettings) -> RouterSettings:
        """With the model that was last reloaded, under the name that clients know."""
        if not self.updates.model:
            return settings
        names = settings.served_model_name or [settings.model]
        where = {"model": self.updates.model, "revision": self.updates.revision}
        return settings.model_copy(update=where | {"served_model_name": names})

    def write(self) -> None:
        if self._fd is not None:
            os.ftruncate(self._fd, os.pwrite(self._fd, self.updates.SerializeToString(), 0))
