"""What the commands that call a server have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
import grpc

from shardline.cli.options import option
from shardline.client import DEFAULT_ADDRESS, Client
from shardline.errors import RequestError

address_option = option("--address", default=DEFAULT_ADDRESS, help="The router's gRPC address.")


@contextmanager
def connect(address: str) -> Iterator[Client]:
    with Client(address, connect_timeout=0) as client:
        try:
            client.status(timeout=10)
        except RequestError as error:
            cause = error.details().rpartition(": ")[2]
            raise click.ClickException(
                f"no Shardline server answers at {address} (--address): {cause}. "
                "Start one with `shardline serve MODEL`."
            ) from None
        try:
            yield client
        except RequestError as error:
            mine = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            raise click.ClickException(error.details() if mine else str(error)) from None
