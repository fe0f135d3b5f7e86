"""What the commands that call a server have in common."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click
import grpc

from shardline.cli.options import build, option, settings_options
from shardline.client import DEFAULT_ADDRESS, Client
from shardline.errors import RequestError
from shardline.settings import ClientSettings
from shardline_protos.inference_pb2 import GROUP_STATE_READY

# How gRPC words it when something did accept the connection, and then it went wrong.
_HUNG_UP = re.compile("handshake|verif|socket closed|reset by peer|end of tcp|broken pipe", re.I)


@dataclass(frozen=True)
class Target:
    address: str
    access: ClientSettings


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say which server to call and how, and passes them on as `target`."""

    @option("--address", default=DEFAULT_ADDRESS, help="The router's gRPC address.")
    @settings_options(ClientSettings)
    @wraps(command)
    def with_target(address: str, **values: Any) -> None:
        access = {name: values.pop(name) for name in ClientSettings.model_fields}
        command(target=Target(address, build(ClientSettings, access)), **values)

    return with_target


@contextmanager
def connect(target: Target, needs_shards: bool = True) -> Iterator[Client]:
    address = target.address
    if address.startswith(("http://", "https://", "tcp://")):
        raise click.UsageError(
            f"--address is {address!r}; it takes host:port, like {DEFAULT_ADDRESS}"
        )
    try:
        client = Client(address, connect_timeout=0, **dict(target.access))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with client:
        try:
            groups = client.status(timeout=10).groups
        except RequestError as error:
            raise click.ClickException(_explain(error, target)) from None
        if needs_shards and not any(group.state == GROUP_STATE_READY for group in groups):
            click.echo("Waiting for shards; `shardline status` shows their progress.", err=True)
        try:
            yield client
        except RequestError as error:
            mine = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            raise click.ClickException(error.details() if mine else str(error)) from None


def _explain(error: RequestError, target: Target) -> str:
    """Why the first call failed. gRPC gives one code to a closed port and a failed handshake."""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        fault = "refuses this API key" if target.access.api_key else "needs an API key"
        return f"the server at {target.address} {fault} (--api-key, or SHARDLINE_API_KEY)"
    cause = error.details().rpartition(": ")[2].rstrip(".")
    if not _HUNG_UP.search(error.details()):
        advice = "Start one with `shardline serve MODEL`."
    elif target.access.uses_tls:
        advice = (
            "Check that it speaks TLS, that --tls-ca and --tls-server-name fit its certificate, "
            "and whether it wants --tls-client-cert."
        )
    else:
        advice = "If it speaks TLS, pass --tls or --tls-ca."
    return f"no Shardline server answers at {target.address} (--address): {cause}. {advice}"
