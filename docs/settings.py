"""Writes docs/settings.md from the settings classes: python -m docs.settings"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from shardline.settings import (
    ClientSettings,
    NodeSettings,
    ServeSettings,
    TelemetrySettings,
    flags_of,
)
from shardline_router.settings import RouterSettings
from shardline_shard.settings import ComputeSettings, ShardSettings

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
<!-- `make format` writes this page from the settings classes. -->

# Settings

Each flag is also an environment variable: `--max-model-len` is `SHARDLINE_MAX_MODEL_LEN`. A flag
wins over its variable. `LLM(...)` takes the flags of `serve` as keyword arguments. So these
three are alike:

```console
$ shardline serve MODEL --max-model-len 4096
$ SHARDLINE_MAX_MODEL_LEN=4096 shardline serve MODEL
>>> LLM(MODEL, max_model_len=4096)
```
"""


def section(title, fields):
    rows = [f"\n## {title}\n", "| Flag | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        flags = ", ".join(f"`{flag}`" for flag in flags_of(name, field))
        default = (
            ""
            if field.default in (None, "", {}, []) or field.default is False
            else f"`{field.default}`"
        )
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning = field.description + (f" One of {', '.join(choices)}." if choices else "")
        rows.append(f"| {flags} | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def own(kind, *others):
    """The flags of `kind` that mean the same in none of the `others`."""
    seen = {field.description for other in others for field in other.model_fields.values()}
    return {
        name: field
        for name, field in kind.model_fields.items()
        if not field.is_required() and field.description not in seen
    }


def render():
    shared = RouterSettings, ComputeSettings, TelemetrySettings
    routers = own(RouterSettings, ShardSettings)
    both = {name: field for name, field in own(RouterSettings).items() if name not in routers}
    return (
        INTRODUCTION
        + section("`serve` and `router`", routers)
        + section("`serve` and `shard`", own(ComputeSettings))
        + section("`serve` only", own(ServeSettings, *shared))
        + section("`shard` only", own(ShardSettings, *shared) | own(NodeSettings))
        + section("All three", both | own(TelemetrySettings))
        + section("Clients", own(ClientSettings))
    )


if __name__ == "__main__":
    PAGE.write_text(render())
