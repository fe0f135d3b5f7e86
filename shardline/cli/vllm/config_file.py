"""Reads `--config`: YAML whose keys are flags."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from click import UsageError

from shardline.cli.vllm.arguments import assign, find
from shardline.vllm.errors import FlagError
from shardline.vllm.flags import GUARDS, Given


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON and YAML 1.2 do. PyYAML wants a dot and a sign in it."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def read_config(path: str) -> Given:
    typed, written = _load(path)
    given: Given = {}
    try:
        for key, value in typed.items():
            spelling = f"--{str(key).lstrip('-')}"
            if value is not None and value != []:
                assign(given, spelling, _words(value, written.get(key, value)))
            elif (flag := find(spelling)[0]).name in GUARDS:
                raise UsageError(f"{flag} needs a value")
    except (UsageError, FlagError) as error:
        raise UsageError(f"--config {path}: {error}") from None
    if "config" in given:
        raise UsageError(f"--config {path} names another --config")
    return given


def _load(path: str) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The file as YAML reads it, and with each value left as text: the name 3.10 is not 3.1."""
    try:
        data = Path(path).expanduser().read_bytes()  # YAML tells the encoding by its mark.
        typed, written = yaml.load(data, _Loader), yaml.load(data, yaml.BaseLoader)
    except OSError as error:
        raise UsageError(f"cannot read {path} (--config): {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Its own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}, column {mark.column + 1}" if mark else " in UTF-8"
        raise UsageError(f"--config {path} is not valid YAML{place}") from None
    if typed is None:
        return {}, {}
    if not isinstance(typed, dict):
        raise UsageError(f"--config {path} must have a line of `flag: value` for each flag")
    return typed, written


def _words(value: Any, written: Any) -> list[str]:
    """What would follow the flag on a command line."""
    if isinstance(value, list):
        return [word for pair in zip(value, written, strict=True) for word in _words(*pair)]
    if not isinstance(value, dict | bool):
        return [str(written)]
    try:
        return [json.dumps(value, default=str)]
    except (TypeError, ValueError) as error:
        raise UsageError(f"a value is not JSON: {error}") from None
