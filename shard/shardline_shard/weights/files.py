"""Finds a model's weight files, downloading them if need be."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from tqdm import tqdm

from shardline_protos import wire_pb2 as wire
from shardline_shard.errors import StartError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SAMPLES = 64


def weight_files(model: wire.Model, on_progress: Callable[[float], None]) -> list[Path]:
    if single := _fetch(model, _SINGLE, on_progress):
        return [single]
    index = _fetch(model, _INDEX, lambda _: None)
    if index is None:
        raise StartError(f"{model.source} has no weights: neither {_SINGLE} nor {_INDEX} is there")
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartError(f"{index} is not a valid index of weight files: {error!r}") from None

    paths: list[Path] = []
    for name in names:
        path = _fetch(model, name, lambda done: on_progress((len(paths) + done) / len(names)))
        if path is None:
            raise StartError(f"{model.source} lacks the weight file {name}, which its index lists")
        paths.append(path)
    return paths


def fingerprint(paths: list[Path]) -> str:
    """Tells one fine-tune from another by a few bytes from all over each file."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), 256, size * sample // _SAMPLES))
    return digest.hexdigest()[:16]


def _fetch(model: wire.Model, name: str, on_progress: Callable[[float], None]) -> Path | None:
    if (folder := Path(model.source)).is_absolute():
        if not folder.is_dir():
            raise StartError(f"the router serves the folder {folder}, which is not on this host")
        return folder / name if (folder / name).is_file() else None

    class Progress(tqdm):  # type: ignore[type-arg]
        """Draws nothing: several ranks share a terminal, and in a cluster there is none."""

        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)
            self.n = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            on_progress(self.n / (self.total or float("inf")))

    # The hub's cache locks each file, so the ranks of a host download it once between them.
    try:
        return Path(
            hf_hub_download(model.source, name, revision=model.revision, tqdm_class=Progress)
        )
    except hub_errors.GatedRepoError:
        raise StartError(
            f"{model.source} is a gated model: set HF_TOKEN, where this shard runs, to a token "
            "that has access to it"
        ) from None
    except hub_errors.EntryNotFoundError as error:
        if isinstance(error, hub_errors.LocalEntryNotFoundError) and name != _SINGLE:
            raise StartError(
                f"the weights of {model.source} are not cached, and Hugging Face cannot be reached"
            ) from None
        return None
    except Exception as error:
        raise StartError(f"cannot download {name} of {model.source}: {error}") from None
