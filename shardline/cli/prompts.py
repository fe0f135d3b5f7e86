"""`generate` and `chat`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import click
import grpc
from google.protobuf.json_format import MessageToJson

from shardline.cli.connecting import Target, connect, target_options
from shardline.cli.options import option
from shardline.errors import RequestError
from shardline_protos.inference_pb2 import GenerateResponse

_INT32 = click.IntRange(-(2**31), 2**31 - 1)  # The server has the real limits.
_COUNT: dict[str, Any] = {"type": _INT32, "metavar": "INTEGER"}
_SAMPLING: list[Callable[[Any], Any]] = [
    # It has no variable: SHARDLINE_MODEL is a server's MODEL, and may be set in the same shell.
    click.option("--model", default="", help="A LoRA adapter's name. Default: the base model."),
    option("--max-tokens", default=256, help="The most tokens to generate.", **_COUNT),
    option("--temperature", type=float, help="0 is greedy."),
    option("--top-k", help="Keep only this many of the likeliest tokens.", **_COUNT),
    option("--top-p", type=float, help="Keep only the likeliest tokens that add up to this."),
    option("--min-p", type=float, help="Drop tokens under this fraction of the likeliest."),
    option("--seed", type=int, help="Makes sampling repeatable."),
    option("--repetition-penalty", type=float, help="Above 1, discourages repeats."),
    option("--stop", multiple=True, help="End at this string. May be given several times."),
    option("--ignore-eos", is_flag=True, help="Carry on past the model's end token."),
]


def _sampling_options(command: Callable[..., None]) -> Callable[..., None]:
    return reduce(lambda decorated, add: add(decorated), reversed(_SAMPLING), command)


@click.command()
@click.argument("prompt")
@target_options
@_sampling_options
@option("--json", "as_json", is_flag=True, help="Print each response message as a line of JSON.")
def generate(prompt: str, target: Target, as_json: bool, **options: Any) -> None:
    """Stream the continuation of PROMPT. With `-`, read it from standard input."""
    prompt = _as_text(sys.stdin.buffer.read() if prompt == "-" else prompt)
    with connect(target) as client:
        responses = client.generate(prompt, **options)
        if not as_json:
            _print(responses)
            return
        for response in responses:
            click.echo(MessageToJson(response, preserving_proto_field_name=True, indent=None))


@click.command()
@click.argument("message", required=False)
@target_options
@option("--system", help="A system prompt, in place of the model's own.")
@_sampling_options
def chat(message: str | None, target: Target, system: str | None, **options: Any) -> None:
    """Answer MESSAGE or, without one, hold a conversation until Ctrl-D.

    A model's thoughts go to standard error, and its answer to standard output.
    """
    history = [{"role": "system", "content": _as_text(system)}] if system else []
    talking = message is None and sys.stdin.isatty()
    with connect(target) as client:
        for line in _read_turns(talking) if message is None else [message]:
            turn = {"role": "user", "content": _as_text(line)}
            try:
                answer = _print(client.chat([*history, turn], **options))
            except RequestError as error:
                if not talking or error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                click.echo(f"Error: {error.details()}", err=True)
            else:
                history += [turn, {"role": "assistant", **answer}]


def _read_turns(talking: bool) -> Iterator[str]:
    if talking:
        import readline  # noqa: F401 (gives `input` line editing and history)
    while True:
        try:
            if line := input("> " if talking else "").strip():
                yield line
        except EOFError:
            return


def _as_text(given: str | bytes) -> str:
    """Drops a byte-order mark, and refuses what is not UTF-8."""
    data = given if isinstance(given, bytes) else given.encode(errors="surrogateescape")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"the text is not UTF-8: {error}") from None


def _print(responses: Iterable[GenerateResponse]) -> dict[str, str]:
    """Returns what was said, as the fields of a message."""
    said, thinking = {"content": "", "reasoning": ""}, False
    for response in responses:
        if response.reasoning:
            click.secho(response.reasoning, nl=False, err=True, dim=True)
            thinking = True
        if thinking and (response.text or response.finish_reason):
            click.echo(err=True)
            thinking = False
        click.echo(response.text, nl=False)
        said["content"] += response.text
        said["reasoning"] += response.reasoning
    click.echo()
    return said
