"""`vllm serve`: `serve`, for a command line that was written for vLLM."""

import logging
import os
from collections.abc import Sequence

import click

from shardline.cli import servers
from shardline.cli.vllm.arguments import parse
from shardline.cli.vllm.config_file import read_config
from shardline.telemetry import start_logging
from shardline.vllm.errors import FlagError
from shardline.vllm.flags import FLAGS, Given
from shardline.vllm.translation import Translation

log = logging.getLogger(__name__)

_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "allow_runtime_updates",
    "VLLM_API_KEY": "api_key",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "http_keep_alive",
    "VLLM_LOGGING_LEVEL": "log_level",
}


class _Verbatim(click.Command):
    """Click cannot parse flags that take several values, or that have dots in them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(word.partition("=")[0] in ctx.help_option_names for word in args):
            return super().parse_args(ctx, ["--help"])
        ctx.params["arguments"] = args
        return []

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Honoured"):
            flags = sorted(str(flag) for flag in FLAGS.values() if flag.fate == "honoured")
            for pair in zip(flags[::2], [*flags[1::2], ""], strict=False):
                formatter.write(f"  {pair[0]:<36}{pair[1]}".rstrip() + "\n")


@click.command(cls=_Verbatim, options_metavar="MODEL [vLLM's flags]")
def serve(arguments: Sequence[str]) -> None:
    """Start a server from the arguments of `vllm serve`.

    --port is for HTTP, and gRPC takes a free port unless --grpc-port names one. Each of vLLM's
    flags is honoured, or noted as not needed, or refused if ignoring it would change results. The
    other flags of `shardline serve` work here too.
    """
    translation = translate(arguments)
    # Hugging Face's library reads these as it is imported, which nothing has done yet.
    os.environ.update(translation.variables)
    start_logging(translation.settings, "launcher")
    for note in translation.notes:
        log.info("%s", note)
    servers.launch(translation.settings)


@click.group(commands=[serve])
def vllm() -> None:
    """Take a command line that was written for vLLM."""


def translate(arguments: Sequence[str]) -> Translation:
    try:
        return _translate(arguments)
    except FlagError as error:
        raise click.UsageError(str(error)) from None


def _translate(arguments: Sequence[str]) -> Translation:
    """Flags win over --config, that over SHARDLINE_<FLAG>, and that over vLLM's variables."""
    flags = parse(arguments)
    filed = read_config(path) if (path := flags.pop("config", None)) else {}
    given = {name: value for name, value in filed.items() if name not in flags} | flags
    given = _from_variables(given) | given
    if not (model := given.get("model") or os.environ.get("SHARDLINE_MODEL")):
        raise click.UsageError("MODEL is missing: give it first, or as `model` in --config")
    defaults = servers.serve.make_context("serve", ["--", model], default_map={"port": 0}).params
    translation = Translation(given, defaults)
    if not (given.get("host") or os.environ.get("SHARDLINE_HOST")):
        translation.notes.append("only this machine can connect; --host 0.0.0.0 admits others")
    return translation


def _from_variables(given: Given) -> Given:
    found: Given = {}
    for variable, setting in _VARIABLES.items():
        value, flag = os.environ.get(variable), FLAGS[setting.replace("_", "-")]
        if value is None or flag.name in given or f"SHARDLINE_{setting.upper()}" in os.environ:
            continue
        if setting == "api_key" and not value.strip():  # which would leave a server open
            raise click.UsageError(f"{variable} is set, but empty")
        found[flag.name] = [value] if flag.takes == "several" else value
    return found
