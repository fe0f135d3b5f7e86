"""Lends this process the Hugging Face token and cache that an `LLM` gave to its server."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardline.proxies import exemptions

_lending = threading.Lock()


@contextmanager
def hub_access(variables: Mapping[str, str]) -> Iterator[None]:
    """The library reads its token at each call, but its cache's variable only at import."""
    from huggingface_hub import constants

    with _lending, ExitStack() as undo:
        if folder := variables.get("HF_HUB_CACHE"):
            undo.callback(setattr, constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
            constants.HF_HUB_CACHE = str(Path(folder).expanduser())
        lent = exemptions([constants.ENDPOINT])
        if token := variables.get("HF_TOKEN"):
            lent["HF_TOKEN"] = token
        for name, value in lent.items():
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                undo.callback(os.environ.pop, name)
            os.environ[name] = value
        yield
