"""Lends this process the Hugging Face token and cache that an `LLM` gave to its server."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

_lending = threading.Lock()


@contextmanager
def hub_access(variables: Mapping[str, str]) -> Iterator[None]:
    """The library reads its token at each call, but its cache's variable only at import."""
    from huggingface_hub import constants

    with _lending, ExitStack() as undo:
        if folder := variables.get("HF_HUB_CACHE"):
            undo.callback(setattr, constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
            constants.HF_HUB_CACHE = str(Path(folder).expanduser())
        if token := variables.get("HF_TOKEN"):
            if "HF_TOKEN" in os.environ:
                undo.callback(os.environ.update, HF_TOKEN=os.environ["HF_TOKEN"])
            else:
                undo.callback(os.environ.pop, "HF_TOKEN")
            os.environ["HF_TOKEN"] = token
        yield
