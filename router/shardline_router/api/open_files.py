"""Divides the router's file descriptors between its listeners."""

import resource
from typing import NamedTuple

_USUAL_CONNECTIONS = 8192  # on each port
_KEPT = 128  # descriptors, for shards, files and libraries
_GRPC_SHARE = 4  # Its calls share connections, so it gets one in this many.


class ConnectionLimits(NamedTuple):
    http: int
    grpc: int
    cause: str  # what to raise, for more


def connection_limits(max_waiting: int) -> ConnectionLimits:
    """Raises the soft limit, whose usual 1,024 is only for programs that call select()."""
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    wanted, free = max(_USUAL_CONNECTIONS, 2 * max_waiting), max(files - _KEPT, files // 2)
    http = min(wanted, free - free // _GRPC_SHARE)
    cause = (
        "--max-waiting" if http == wanted else f"the router may open {files:,} files: ulimit -Hn"
    )
    return ConnectionLimits(http, min(wanted, free - http), cause)
