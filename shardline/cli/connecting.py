"""What the commands that call a server have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
import grpc

from shardline.cli.options import option
from shardline.client import DEFAULT_ADDRESS, Client
from shardline.errors import RequestError
from shardline_protos.inference_pb2 import GROUP_STATE_READY

address_option = option("--address", default=DEFAULT_ADDRESS, help="The router's gRPC address.")


@contextmanager
def connect(address: str, needs_shards: bool = True) -> Iterator[Client]:
    if address.startswith(("http://", "https://", "tcp://")):
        raise click.UsageError(
            f"--address is {address!r}; it takes host:port, like {DEFAULT_ADDRESS}"
        )
    with Client(address, connect_timeout=0) as client:
        try:
            groups = client.status(timeout=10).groups
        except RequestError as error:
            cause = error.details().rpartition(": ")[2]
            raise click.ClickException(
                f"no Shardline server answers at {address} (--address): {cause}. "
                "Start one with `shardline serve MODEL`."
            ) from None
        if needs_shards and not any(group.state == GROUP_STATE_READY for group in groups):
            click.echo("Waiting for shards; `shardline status` shows their progress.", err=True)
        try:
            yield client
        except RequestError as error:
            mine = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            raise click.ClickException(error.details() if mine else str(error)) from None
