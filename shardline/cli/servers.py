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
    "local_shards": ["LOCAL_WORLD_SIZE"],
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
        Supervisor(settings, lambda view: _announce(view, settings, settings)).run()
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
            _announce(view, bound, telemetry)

    become_router(build(RouterSettings, values), telemetry, observe, complain=log.error)


@click.command()
@settings_options(ShardSettings, TelemetrySettings, fallbacks=_FROM_LAUNCHERS)
def shard(**values: Any) -> None:
    """Run one shard alone. It learns the model from the router.

    --rank and --tp default to what torchrun, Slurm or LeaderWorkerSet has set.
    """
    become_shard(build(ShardSettings, values), build(TelemetrySettings, values), complain=log.error)


def _announce(view: RouterView, settings: RouterSettings, telemetry: TelemetrySettings) -> None:
    url = f"{'https' if settings.tls_cert else 'http'}://{view.http_address}"
    ready = f"Ready: {view.model} on gRPC {view.address}, health on {url}/health"
    if telemetry.log_format == "json":
        log.info("%s", ready)
        return
    ours, grpcurl = _client_flags(view.address, settings)
    request = '{"prompt": "Once upon a time", "max_tokens": 32}'
    hint = "  export SHARDLINE_API_KEY=...\n" if settings.api_key else ""
    click.echo(
        f"{ready}\n{hint}"
        f'  shardline generate{ours} "Once upon a time"\n'
        f"  grpcurl{grpcurl} -d '{request}' {view.address} shardline.v1.InferenceService/Generate"
    )


def _client_flags(address: str, settings: RouterSettings) -> tuple[str, str]:
    """What `shardline generate` and grpcurl need to get in, with stand-ins for what is private."""
    flags = [
        (address != DEFAULT_ADDRESS, f" --address {address}", ""),
        (not settings.tls_cert, "", " -plaintext"),
        (settings.tls_cert, " --tls-ca CA.pem", " -cacert CA.pem"),
        (
            settings.tls_client_ca,
            " --tls-client-cert CERT.pem --tls-client-key KEY.pem",
            " -cert CERT.pem -key KEY.pem",
        ),
        # Each reads the variable for itself, which keeps the key off its command line.
        (settings.api_key, "", " -expand-headers -H 'authorization: Bearer ${SHARDLINE_API_KEY}'"),
    ]
    ours, grpcurl = zip(*(pair for needed, *pair in flags if needed), strict=True)
    return "".join(ours), "".join(grpcurl)
