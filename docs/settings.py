"""Writes docs/settings.md from the settings classes: python -m docs.settings"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from shardline.cli.options import flags_of
from shardline.settings import ServeSettings, TelemetrySettings
from shardline_router.settings import RouterSettings
from shardline_shard.settings import ComputeSettings, ShardSettings

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
<!-- `make format` writes this page from the settings classes. -->

# Settings

Each flag is also an environment variable: `--max-model-len` is `SHARDLINE_MAX_MODEL_LEN`. A flag
wins over its variable. `LLM(...)` takes the flags of `serve` as keyword arguments.
"""


def section(title, kind, *without):
    rows = [f"\n## {title}\n", "| Flag | Default | Meaning |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        seen = (other.model_fields.get(name) for other in without)
        if field.is_required() or any(f and f.description == field.description for f in seen):
            continue
        flags = ", ".join(f"`{flag}`" for flag in flags_of(name, field))
        default = (
            "" if field.default in (None, "") or field.default is False else f"`{field.default}`"
        )
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning = field.description + (f" One of {', '.join(choices)}." if choices else "")
        rows.append(f"| {flags} | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def render():
    shared = RouterSettings, ComputeSettings, TelemetrySettings
    return (
        INTRODUCTION
        + section("`serve` and `router`", RouterSettings)
        + section("`serve` and `shard`", ComputeSettings)
        + section("`serve` only", ServeSettings, *shared)
        + section("`shard` only", ShardSettings, ComputeSettings)
        + section("All three", TelemetrySettings)
    )


if __name__ == "__main__":
    PAGE.write_text(render())
