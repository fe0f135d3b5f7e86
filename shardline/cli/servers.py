"""`serve`, `router` and `shard`."""

import logging
import os
from typing import Any

import click

from shardline.cli.options import build, settings_options
from shardline.client import DEFAULT_ADDRESS
from shardline.errors import LaunchError
from shardline.launcher.notices import RouterView
from shardline.launcher.supervisor import Supervisor
from shardline.processes import CRASHED, become_router, become_shard
from shardline.settings import ServeSettings, TelemetrySettings
from shardline.telemetry import start_logging
from shardline_protos.inference_pb2 import GetStatusResponse
from shardline_router.settings import RouterSettings
from shardline_shard.settings import ShardSettings

log = logging.getLogger(__name__)

# What torchrun, Slurm and LeaderWorkerSet tell the processes that they start.
_FROM_LAUNCHERS = {
    "rank": ["RANK", "SLURM_PROCID", "LWS_WORKER_INDEX"],
    "tp": ["WORLD_SIZE", "SLURM_NTASKS", "LWS_GROUP_SIZE"],
    "gpu": ["LOCAL_RANK", "SLURM_LOCALID"],
    "group": ["SLURM_JOB_ID", "LWS_LEADER_ADDRESS"],
}


@click.command()
@settings_options(ServeSettings)
def serve(**values: Any) -> None:
    """Start a router and its shards on this machine, and keep them running.

    MODEL is a Hugging Face name or a local folder. Each flag is also an environment variable,
    SHARDLINE_<FLAG>.
    """
    settings = build(ServeSettings, values)
    start_logging(settings, "launcher")
    log.info("starting %s on %d x %d ranks", settings.model, settings.replicas, settings.tp)
    try:
        Supervisor(settings, lambda view: _announce(view, settings)).run()
    except LaunchError as error:
        log.error("%s", error)
        os._exit(CRASHED)
    os._exit(0)  # Unloading torch would take longer than the whole stop.


@click.command()
@settings_options(RouterSettings, TelemetrySettings)
def router(**values: Any) -> None:
    """Run the router alone. Shards may join it, and leave, at any time."""
    telemetry, announced = build(TelemetrySettings, values), False

    def observe(bound: RouterSettings, status: GetStatusResponse) -> None:
        nonlocal announced
        if not announced and (view := RouterView.of(bound, status)).steps_of_ready_groups:
            announced = True
            _announce(view, telemetry)

    become_router(build(RouterSettings, values), telemetry, observe, complain=log.error)


@click.command()
@settings_options(ShardSettings, TelemetrySettings, fallbacks=_FROM_LAUNCHERS)
def shard(**values: Any) -> None:
    """Run one shard alone. It learns the model from the router.

    --rank and --tp default to what torchrun, Slurm or LeaderWorkerSet has set.
    """
    become_shard(build(ShardSettings, values), build(TelemetrySettings, values), complain=log.error)


def _announce(view: RouterView, telemetry: TelemetrySettings) -> None:
    ready = (
        f"Ready: {view.model} on gRPC {view.address}, health on http://{view.http_address}/health"
    )
    if telemetry.log_format == "json":
        log.info("%s", ready)
        return
    address = "" if view.address == DEFAULT_ADDRESS else f" --address {view.address}"
    request = '{"prompt": "Once upon a time", "max_tokens": 32}'
    click.echo(
        f"{ready}\n"
        f'  shardline generate{address} "Once upon a time"\n'
        f"  grpcurl -plaintext -d '{request}' {view.address} shardline.v1.InferenceService/Generate"
    )
