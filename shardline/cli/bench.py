"""`bench`. Its libraries are slow to import, so they wait until it runs."""

import asyncio
import json
import math
import random
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from shardline.bench.workload import Workload
from shardline.cli.connecting import Target, connect, target_options
from shardline.cli.options import OutputFile, build, settings_options
from shardline.errors import LaunchError
from shardline.launcher.private import PrivateServer
from shardline.settings import ClientSettings, ServeSettings

if TYPE_CHECKING:
    from shardline.bench import targets

_COUNT = click.IntRange(min=1)

# The server of `latency` is for it alone, whatever the environment says of a real one.
_LOOPBACK = {"host": "127.0.0.1", "port": 0, "http_port": 0, "shard_endpoint": ""}
_UNGUARDED = dict.fromkeys(["api_key", "tls_cert", "tls_key", "tls_client_ca"])
_PRIVATE = {**_LOOPBACK, **_UNGUARDED, "drain_timeout": 0}


class _Levels(click.types.StringParamType):
    name = "N[,N...]"

    def __init__(self, kind: type[float]) -> None:
        self._kind = kind

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            levels = [self._kind(part) for part in value.split(",")]
        except ValueError:
            levels = [0]
        if not all(0 < level < math.inf for level in levels):
            numbers = "positive whole numbers" if self._kind is int else "positive numbers"
            self.fail(f"{value!r} must be {numbers} with commas between, like 1,4,16")
        return levels


def _workload_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        ("--input-tokens", _COUNT, 128, "Each prompt's own length."),
        ("--output-tokens", _COUNT, 64, "Each output's length."),
        ("--shared-tokens", click.IntRange(min=0), 0, "A cached prefix that all prompts share."),
        ("--temperature", click.FloatRange(min=0), 0, "0 is greedy."),
        ("--top-p", click.FloatRange(0, 1, min_open=True), 1, "The nucleus to sample from."),
        ("--seed", int, None, "Repeats prompts and arrivals. A server may have cached the former."),
        ("--plot", OutputFile(".png", ".svg", ".pdf"), None, "Draw latency against throughput."),
    ]
    for flag, kind, default, text in reversed(options):
        command = click.option(flag, type=kind, default=default, help=text, show_default=True)(
            command
        )
    return click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")(command)


@click.group(invoke_without_command=True)
@target_options
@click.option("--url", help="Load this OpenAI-compatible server over HTTP instead.")
@click.option("--model", default="", help="The model or adapter to ask for. Default: the first.")
@click.option("--concurrency", type=_Levels(int), help="Requests at once. Default: 1,4,16.")
@click.option("--rate", type=_Levels(float), help="Poisson arrivals a second, instead.")
@click.option("--requests", type=_COUNT, help="At each level. Default: 4 rounds, or 20 s' worth.")
@click.option(
    "--ignore-eos/--no-ignore-eos", default=True, help="Some servers refuse the field that says so."
)
@_workload_options
def bench(
    target: Target,
    url: str | None,
    model: str,
    concurrency: list[int] | None,
    rate: list[float] | None,
    requests: int | None,
    **options: Any,
) -> None:
    """Load a running server at one or more levels, and report throughput and latency."""
    context, access = click.get_current_context(), target.access
    by_flag = click.core.ParameterSource.COMMANDLINE
    flags = {name for name in context.params if context.get_parameter_source(name) is by_flag}
    if context.invoked_subcommand:
        if flags:
            raise click.UsageError("give the options of `latency` after that word")
        return
    for one, other in ("concurrency", "rate"), ("address", "url"):
        if {one, other} <= flags:
            raise click.UsageError(f"give --{one} or --{other}, not both")
    from shardline.bench.targets import over_grpc, over_http

    if rate:
        levels = [{"rate": n, "requests": requests or max(8, round(20 * n))} for n in rate]
    else:
        levels = [
            {"concurrency": min(n, requests or n), "requests": requests or max(8, 4 * n)}
            for n in concurrency or [1, 4, 16]
        ]
    if url is None:
        with connect(target):
            _run(over_grpc(target.address, model, **dict(access)), levels, **options)
        return
    if not url.startswith(("http://", "https://")):
        raise click.UsageError(f"--url is {url!r}; it must look like http://127.0.0.1:8000")
    if access.uses_tls and url.startswith("http://"):
        raise click.UsageError(f"--url is {url!r}; with --tls or its kin it must start with https")
    if access.tls_server_name:
        raise click.UsageError("--tls-server-name is for --address; put the name in --url")
    api_key = access.api_key.get_secret_value() if access.api_key else ""
    _run(over_http(url, model, api_key, ssl=_tls(access)), levels, **options)


@bench.command()
@click.option("--batch-size", type=_Levels(int), default="8", show_default=True)
@click.option("--iterations", type=_COUNT, default=3, show_default=True, help="Batches to time.")
@_workload_options
@settings_options(ServeSettings, without=_PRIVATE)
def latency(batch_size: list[int], iterations: int, **values: Any) -> None:
    """Start MODEL's ranks, time whole batches on them, and stop them."""
    from shardline.bench.targets import over_grpc

    settings = build(ServeSettings, values | _PRIVATE)
    options = {name: values[name] for name in values.keys() - ServeSettings.model_fields.keys()}
    try:
        server = PrivateServer(settings)
    except LaunchError as error:
        raise click.ClickException(str(error)) from None
    try:
        levels = [{"concurrency": size, "requests": size} for size in batch_size]
        _run(over_grpc(server.address, use_proxy=False), levels, iterations, **options)
    finally:
        server.stop()


def _run(
    target: "targets.Target",
    levels: list[dict[str, Any]],
    iterations: int = 1,
    *,
    seed: int | None,
    plot: Path | None,
    as_json: bool,
    **shape: Any,
) -> None:
    from shardline.bench import report
    from shardline.bench.load import measure
    from shardline.bench.targets import Failure

    dice, summaries, faults = random.Random(seed), [], list[str]()

    async def sweep(on_done: Callable[[], None]) -> None:
        async with target as generate:
            for level in levels:
                result = await measure(
                    generate, Workload(**level, **shape), dice, on_done, iterations
                )
                summaries.append(result.summary())

    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
    quiet = not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=quiet) as progress:
        bar = progress.add_task("Requests", total=iterations * sum(n["requests"] for n in levels))
        try:
            asyncio.run(sweep(lambda: progress.advance(bar)))
        except (Failure, KeyboardInterrupt) as cause:
            faults.append(str(cause) or "interrupted")
    if not summaries:
        raise click.ClickException(*faults)

    if as_json:
        click.echo(json.dumps(summaries, indent=2))
    else:
        Console().print(report.table(summaries))
    for warning in report.warnings(summaries):
        click.echo(f"Warning: {warning}", err=True)
    if plot:
        try:
            report.plot(summaries, plot)
        except OSError as error:
            faults.append(f"cannot write {plot}: {error.strerror}")
    if faults := report.failures(summaries) + faults:
        raise click.ClickException("\n".join(faults))


def _tls(access: ClientSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=access.tls_ca)
        if access.tls_client_cert:
            context.load_cert_chain(access.tls_client_cert, access.tls_client_key)
    except OSError as error:
        raise click.UsageError(f"cannot load --tls-ca or --tls-client-cert: {error}") from None
    return context
