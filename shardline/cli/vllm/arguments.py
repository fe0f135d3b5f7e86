"""Reads a command line as vLLM does. No error repeats a value, since any might be a key."""

import difflib
import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from click import UsageError

from shardline.vllm.flags import FLAGS, OBJECTS, SECRETS, SHORT, Flag, Given
from shardline.vllm.values import DEEPEST, json_object, size

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


def parse(arguments: Sequence[str]) -> Given:
    given: Given = {}
    rest, last, model = deque(arguments), "MODEL", None
    may_be_secret = False  # whether the next word could have been meant as a secret's value
    while rest:
        if _is_flag(word := rest.popleft()):
            spelling, equals, attached = re.sub(r"^-O(?=[\d{])", "-O=", word).partition("=")
            values = [attached] if equals else []
            flag, _ = _find_after_secret(last, spelling) if may_be_secret else find(spelling)
            most = {"nothing": 0, "several": len(arguments)}.get(flag.takes, 1)
            while rest and not _is_flag(rest[0]) and len(values) < most:
                values.append(rest.popleft())
            if flag.takes == "nothing" and rest and rest[0].lower() in ("true", "false"):
                values.append(rest.popleft())
            assign(given, spelling, values)
            last = str(flag)
            may_be_secret = flag.name in SECRETS and (not values or flag.takes == "several")
        elif model is None:
            model, last, may_be_secret = word, "MODEL", False
        else:
            raise UsageError(f"there is a stray value after {last}")
    return given if model is None else given | {"model": model}


def find(spelling: str) -> tuple[Flag, bool]:
    """The flag, and False if this is its `--no-` form. Any start that only one has will do."""
    written = re.split(r"[^\w-]", spelling)[0]
    for secret in SECRETS:  # Whatever is stuck to its name is likely its value.
        if written.lstrip("-").replace("_", "-").startswith(secret):
            written = written[: len(written) - len(written.lstrip("-")) + len(secret)]
    if spelling.partition(".")[0] != written:
        raise UsageError(f"{written:.100} and its value must be two arguments, or joined by `=`")
    short = "" if written.startswith("--") else SHORT.get(written[1:], "")
    name = short or written.removeprefix("--").replace("_", "-")
    forms = {name: (flag, True) for name, flag in FLAGS.items()} | {
        f"no-{name}": (flag, False) for name, flag in FLAGS.items() if flag.takes == "nothing"
    }
    matches = [name] if name in forms else [form for form in forms if form.startswith(name)]
    if len(matches) == 1:
        return forms[matches[0]]
    if name and matches:
        raise UsageError(f"{written} could be {' or '.join(f'--{form}' for form in matches[:4])}")
    close = difflib.get_close_matches(name, forms, 1, 0.8)
    hint = f"; did you mean --{close[0]}?" if close else ""
    raise UsageError(f"{written:.100} is not a flag that Shardline knows{hint}")


def assign(given: Given, spelling: str, values: list[str]) -> None:
    flag, positive = find(spelling)
    before, keys = given.pop(flag.name, None), spelling.split(".")[1:]
    if any("\0" in value for value in values):  # No path or variable can hold one.
        raise UsageError(f"{flag} has a null character in its value")
    if flag.takes == "nothing":
        if (truth := _TRUTHS.get(" ".join(values).lower() or "true")) is None or keys:
            raise UsageError(f"{flag} is a switch: give it alone, or as --no-{flag.name}")
        given[flag.name] = truth == positive
    elif not values and flag.takes != "at most one":
        raise UsageError(f"{flag} needs a value")
    elif flag.takes == "several" and not keys:
        given[flag.name] = (before or []) + values if flag.name == "lora" else values
    elif len(values) > 1:
        raise UsageError(f"{flag} takes one value")
    elif keys:
        given[flag.name] = _with_field(flag, before, keys, "".join(values))
    else:
        given[flag.name] = values[0] if values else None


def _find_after_secret(secret: str, spelling: str) -> tuple[Flag, bool]:
    try:
        return find(spelling)
    except UsageError:
        raise UsageError(
            f"the word after {secret} is not a flag that Shardline knows; "
            f"write a value that starts with a dash as {secret}=VALUE"
        ) from None


def _is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None


def _with_field(flag: Flag, before: Any, keys: list[str], text: str) -> dict[str, Any]:
    """`--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`, and `--flag.a+ x,y` adds to a list."""
    if flag.takes != "one" or (flag.fate == "honoured" and flag.name not in OBJECTS):
        raise UsageError(f"{flag} has no fields, so it cannot be written with a dot")
    if isinstance(before, str):
        before = json_object(flag, before) if before.lstrip().startswith("{") else None
    inner = whole = before or {}
    if len(keys) > DEEPEST:
        raise UsageError(f"{flag} is nested more than {DEEPEST} deep")
    *parents, key = keys
    for parent in parents:
        if not isinstance(inner.get(parent), dict):
            inner[parent] = {}
        inner = inner[parent]
    if key.endswith("+"):
        listed = inner.get(key[:-1])
        inner[key[:-1]] = [*(listed if isinstance(listed, list) else []), *text.split(",")]
    else:
        inner[key] = size(text)
        with suppress(ValueError, RecursionError):
            inner[key] = json.loads(text)
    return whole
