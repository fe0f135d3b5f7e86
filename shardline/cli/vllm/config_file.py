"""Reads `--config`: YAML whose keys are flags."""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from click import UsageError

from shardline.cli.vllm.arguments import assign, find
from shardline.vllm.errors import FlagError
from shardline.vllm.flags import GUARDS, Given
from shardline.vllm.values import DEEPEST

_MOST_GROWTH = 100  # times the file's length, by its aliases


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON and YAML 1.2 do. PyYAML wants a dot and a sign in it."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"),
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
    except (OSError, RuntimeError) as error:  # The second is for an unknown ~user.
        reason = getattr(error, "strerror", error)
        raise UsageError(f"cannot read {path} (--config): {reason}") from None
    try:
        _check_size(yaml.compose(data, _Loader), _MOST_GROWTH * len(data))
        typed, written = yaml.load(data, _Loader), yaml.load(data, yaml.BaseLoader)
    except FlagError as error:
        raise UsageError(f"--config {path} {error}") from None
    except Exception as error:  # PyYAML lets out whatever a bad tagged value raises.
        # Its own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        place = " in UTF-8" if isinstance(error, yaml.reader.ReaderError) else place
        raise UsageError(f"--config {path} is not valid YAML{place}") from None
    if typed is None:
        return {}, {}
    if not isinstance(typed, dict):
        raise UsageError(f"--config {path} must have a line of `flag: value` for each flag")
    return typed, written


def _check_size(node: yaml.Node | None, room: int, depth: int = 0) -> int:
    """Returns the room that is left. Aliases can double a value with each line, or never end it."""
    if depth > DEEPEST:
        raise FlagError(f"is nested more than {DEEPEST} deep")
    if room < 0:
        raise FlagError(f"has aliases that make it over {_MOST_GROWTH} times as long")
    if not isinstance(node, yaml.CollectionNode):
        return room - 1 - len(node.value) if node else room
    for inner in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
        room = _check_size(inner, room, depth + 1)
    return room - 1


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
