"""`serve`, `router` and `shard`."""

import logging
import os
from typing import Any, NoReturn

import click

from shardline.cli.options import build, is_given, settings_options
from shardline.client import DEFAULT_ADDRESS
from shardline.errors import LaunchError
from shardline.launcher.node import NodeSupervisor
from shardline.launcher.notices import RouterView
from shardline.launcher.server import ServerSupervisor
from shardline.launcher.supervisor import Supervisor
from shardline.processes import CRASHED, become_router, become_shard
from shardline.settings import NodeSettings, ServeSettings, TelemetrySettings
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
    "node": ["LWS_WORKER_INDEX"],
    "nodes": ["LWS_GROUP_SIZE"],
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
    launch(settings)


def launch(settings: ServeSettings) -> NoReturn:
    log.info("starting %s on %d x %d ranks", settings.model, settings.replicas, settings.ranks)
    _supervise(ServerSupervisor(settings, lambda view: _announce(view, settings, settings)))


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
@settings_options(ShardSettings, NodeSettings, TelemetrySettings, fallbacks=_FROM_LAUNCHERS)
def shard(**values: Any) -> None:
    """Run one shard, or with --local-ranks all of this host's. It learns the model from the router.

    --rank and --tp default to what torchrun, Slurm or LeaderWorkerSet has set.
    """
    settings, ranks = _place_ranks(values)
    telemetry = build(TelemetrySettings, values)
    if ranks is None:
        become_shard(settings, telemetry, complain=log.error)
    start_logging(telemetry, "launcher")
    log.info("starting ranks %d to %d of %d", ranks[0], ranks[-1], settings.ranks)
    _supervise(NodeSupervisor(settings, telemetry, ranks))


def _place_ranks(values: dict[str, Any]) -> tuple[ShardSettings, range | None]:
    """The settings of `shard`, and the ranks that it is to supervise, if any."""
    settings, host = build(ShardSettings, values), build(NodeSettings, values)
    if (count := host.local_ranks) is None:
        if name := next(filter(is_given, ("node", "nodes")), None):
            raise click.UsageError(f"--{name} needs --local-ranks")
        return _with_ranks(settings, settings.tp if _from_launcher() else settings.ranks), None
    if name := next(filter(is_given, ("rank", "gpu")), None):
        raise click.UsageError(
            f"--{name} cannot go with --local-ranks, which sets it for each rank"
        )
    size = settings.ranks if is_given("tp") else count * host.nodes
    ranks = range(host.node * count, (host.node + 1) * count)
    if ranks.stop > size:
        raise click.UsageError(
            f"--node {host.node} with --local-ranks {count} would run rank {ranks[-1]}, "
            f"but the group has only {size} (--tp, --nodes)"
        )
    return _with_ranks(settings, size), ranks


def _from_launcher() -> bool:
    """Whether --tp has been given the size of the whole group."""
    return not is_given("tp") and any(map(os.environ.get, _FROM_LAUNCHERS["tp"]))


def _with_ranks(settings: ShardSettings, size: int) -> ShardSettings:
    tp, spare = divmod(size, stages := settings.pipeline_parallel_size)
    if spare:
        raise click.UsageError(
            f"--pipeline-parallel-size is {stages}, which does not divide the group's {size} ranks"
        )
    return settings.model_copy(update={"tp": tp})


def _supervise(supervisor: Supervisor) -> NoReturn:
    try:
        supervisor.run()
    except LaunchError as error:
        log.error("%s", error)
        os._exit(CRASHED)
    os._exit(0)  # Unloading torch would take longer than the whole stop.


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
