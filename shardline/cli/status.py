"""`status`."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import click
from google.protobuf.json_format import MessageToJson
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shardline.cli.connecting import Target, connect, target_options
from shardline.cli.options import option
from shardline_protos import inference_pb2 as api

_COLUMNS = "GROUP STATE EPOCH STEPS RANK PID HOST DEVICE ALL-REDUCE PHASE"


@click.command()
@target_options
@option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line a second.")
@option("--watch", is_flag=True, help="Refresh each second, until Ctrl-C.")
def status(target: Target, as_json: bool, watch: bool) -> None:
    """Show a server's queue, groups and shards."""
    console = Console(width=None if sys.stdout.isatty() else 200)
    with connect(target, needs_shards=False) as client, suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                while True:
                    live.update(_render(client.status()), refresh=True)
                    time.sleep(1)
        while True:
            if as_json:
                click.echo(_as_json(client.status(), indent=None if watch else 2))
            else:
                console.print(_render(client.status()))
            if not watch:
                return
            time.sleep(1)


def _as_json(status: api.GetStatusResponse, indent: int | None) -> str:
    return MessageToJson(
        status,
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=True,
        indent=indent,
    )


def _render(status: api.GetStatusResponse) -> Group:
    draining = ", draining" if status.draining else ", reloading" if status.reloading else ""
    summary = Text(
        f"{status.model} (router pid {status.router_pid}{draining})\n"
        f"{status.running} running, {status.waiting} waiting, "
        f"KV cache {status.kv_cache_usage:.1%} used\n"
    )
    if not status.groups:
        return Group(summary, Text("No shard has connected."))
    table = Table(*_COLUMNS.split(), box=None, pad_edge=False)
    for group in status.groups:
        state = api.GroupState.Name(group.state).removeprefix("GROUP_STATE_").lower()
        lead: list[object] = [
            group.name,
            "degraded" if group.degraded else state,
            group.epoch,
            group.steps,
        ]
        size = group.tp * max(group.pipeline_parallel_size, 1)
        for shard in group.shards or [None]:
            cells = [*lead, *(_shard_cells(shard, size) if shard else [f"none of {size}"])]
            table.add_row(*(Text(str(cell)) for cell in cells))  # as text, never as markup
            lead = [""] * len(lead)
    return Group(summary, table, *(Text(note) for each in status.groups for note in _notes(each)))


def _notes(group: api.GroupStatus) -> Iterator[str]:
    if weights := group.weights.source and group.weights:
        yield f"{group.name} has {weights.source} ({weights.digest or weights.revision[:16]})"
    for lost in group.missing:
        since = f"{group.name} has been without rank {lost.rank} for {lost.seconds:.0f} s"
        yield f"{since}: it {lost.cause}"
    if group.resize_error:
        yield f"{group.name} cannot resize: {group.resize_error}"


def _shard_cells(shard: api.ShardStatus, size: int) -> list[object]:
    busy = shard.phase in ("downloading", "loading")
    phase = f"{shard.phase} {shard.progress:.0%}" if busy else shard.phase
    if shard.link:
        phase += f" stage {shard.stage}, fed by {shard.link}"
    return [f"{shard.rank} of {size}", shard.pid, shard.host, shard.device, shard.all_reduce, phase]
