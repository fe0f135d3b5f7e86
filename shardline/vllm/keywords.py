"""Reads the keywords of `LLM` as the flags of `vllm serve` that have the same names."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from shardline.vllm.errors import FlagError, UnsupportedError
from shardline.vllm.flags import FLAGS, Flag, Given
from shardline.vllm.translation import Translation

log = logging.getLogger(__name__)


def translate_keywords(keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> Translation:
    given: Given = {}
    for name, value in keywords.items():
        flag = FLAGS.get(name.replace("_", "-"))
        if flag is None or name == "config":  # Only a command line names a file of flags.
            raise TypeError(f"LLM() does not support the argument {name!r}")
        if value is not None:
            # `port` is gRPC's, as in `shardline serve`. vLLM's LLM has none.
            given["grpc-port" if name == "port" else flag.name] = _value_of(flag, value)
    try:
        translation = Translation(given, defaults)
    except UnsupportedError as error:
        names = " or ".join(repr(name.replace("-", "_")) for name in error.names)
        said = _with_keywords(str(error))
        raise TypeError(f"LLM() does not support the argument {names}: {said}") from None
    except FlagError as error:
        said = _with_keywords(str(error))
        raise ValueError(said.removeprefix("grpc_") if "port" in keywords else said) from None
    for note in translation.notes:
        log.info("%s", _with_keywords(note))
    return translation


def _value_of(flag: Flag, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if flag.name == "dtype":
        return str(value).removeprefix("torch.")
    if flag.name in ("api-key", "lora-modules") and not isinstance(value, list | tuple):
        return [value]
    return value


def _with_keywords(message: str) -> str:
    def keyword(match: re.Match[str]) -> str:
        if match[2] not in FLAGS:
            return match[0]
        return match[2].replace("-", "_") + ("=False" if match[1] else "")

    return re.sub(r"(?<![^\s(])--(no-)?([a-z0-9-]+)", keyword, message)
