"""`reload`."""

from contextlib import suppress
from pathlib import Path

import click

from shardline.cli.connecting import Target, connect, target_options
from shardline.errors import RequestError


@click.command()
@click.argument("model")
@click.option("--revision", default="", help="The model's branch, tag or commit.")
@target_options
def reload(target: Target, model: str, revision: str) -> None:
    """Move a server to new weights of the same shape and tokenizer, a group at a time.

    MODEL is a Hugging Face name, or a path that the router and every shard can read. The server
    needs --allow-runtime-updates. It exits 0 once new requests get the new weights.
    """
    with suppress(OSError, RuntimeError):  # The server says what is wrong with it.
        if (path := Path(model).expanduser()).exists():  # The server may be in another folder.
            model = str(path.absolute())
    with connect(target) as client:
        try:
            weights = client.reload(model, revision=revision)
        except RequestError as error:
            raise click.ClickException(error.details()) from None
    click.echo(f"Every group now serves {weights.source} ({weights.digest}).")
