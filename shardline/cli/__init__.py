"""The `shardline` command."""

import click

from shardline.cli.bench import bench
from shardline.cli.doctor import doctor
from shardline.cli.prompts import chat, generate
from shardline.cli.reload import reload
from shardline.cli.servers import router, serve, shard
from shardline.cli.status import status
from shardline.cli.trace import trace
from shardline.cli.vllm import vllm


@click.group(
    commands=[serve, router, shard, generate, chat, status, reload, trace, bench, doctor, vllm],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="shardline")
def main() -> None:
    """A tensor-parallel LLM inference server that loses no stream when a shard dies."""
