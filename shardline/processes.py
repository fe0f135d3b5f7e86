"""Turns the current process into a router or a shard, until it exits."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from shardline.proxies import exemptions
from shardline.settings import TelemetrySettings
from shardline.telemetry import start_logging, start_tracing
from shardline_router import errors as router_errors
from shardline_router.settings import RouterSettings
from shardline_shard import errors as shard_errors
from shardline_shard.service.supervision import Supervision
from shardline_shard.settings import ShardSettings

if TYPE_CHECKING:
    from shardline_router.server import Observer

log = logging.getLogger(__name__)

CRASHED, CANNOT_START = 1, 2  # exit codes

# Libraries must not write around the log, nor start threads in a process that will fork.
_ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # or even a start from the cache waits on the network
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
}


def prepare_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ.update(exemptions([os.environ.get("HF_ENDPOINT", "")]))  # a mirror of the hub


def become_router(
    settings: RouterSettings,
    telemetry: TelemetrySettings,
    observe: "Observer",
    complain: Callable[[str], None],
    journal_fd: int | None = None,
) -> NoReturn:
    def serve() -> None:
        # Transformers loads torch if it can find it, which more than doubles its time and memory.
        sys.modules["torch"] = None  # type: ignore[assignment]
        gc.disable()  # until it serves: collections would take a tenth of the start
        import uvloop

        from shardline_router.server import run_router

        uvloop.run(run_router(settings, observe, journal_fd))

    start_logging(telemetry, "router")
    _run_then_exit(serve, telemetry, "router", complain)


def become_shard(
    settings: ShardSettings,
    telemetry: TelemetrySettings,
    complain: Callable[[str], None],
    supervision: Supervision | None = None,
) -> NoReturn:
    def serve() -> None:
        from shardline_shard.service.shard import run_shard

        run_shard(settings, supervision or Supervision())

    start_logging(telemetry, "shard", group=settings.group, rank=settings.rank)
    _run_then_exit(serve, telemetry, "shard", complain)


def _run_then_exit(
    serve: Callable[[], None],
    telemetry: TelemetrySettings,
    role: str,
    complain: Callable[[str], None],
) -> NoReturn:
    """Skips the interpreter's own exit, which would wait for threads that are blocked on a peer."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))  # until there is something to hand over
    prepare_environment()
    flush_spans, code = start_tracing(telemetry, role), 0
    try:
        serve()
    except (router_errors.StartError, shard_errors.StartError) as error:
        code = CANNOT_START
        complain(str(error))
    except shard_errors.Crash as error:
        code = CRASHED
        complain(str(error))
    except Exception as error:
        code = CRASHED
        log.warning("unexpected error", exc_info=True)
        complain(repr(error))
    flush_spans(0.2 if code == CRASHED else 1)  # Streams may be waiting for its replacement.
    os._exit(code)
