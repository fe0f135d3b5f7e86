"""Finds a model's weight files, downloading them if need be."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from tqdm import tqdm

from shardline_protos import wire_pb2 as wire
from shardline_shard.errors import StartError

# In order of preference. Each is one file, or several that `{name}.index.json` lists.
_MODEL_FILES = "model.safetensors", "pytorch_model.bin"
_ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
_NAME_BYTES = 255

Repository = wire.Model | wire.Adapter


def weight_files(
    model: Repository, on_progress: Callable[[float], None], known: Sequence[str] = ()
) -> dict[str, Path]:
    """By name. Files whose names are `known`, and that are in the cache, need no network."""
    if known:
        return _named_files(model, known, on_progress, "the router has been serving")
    if isinstance(model, wire.Model) and model.gguf_files:
        return _named_files(model, model.gguf_files, on_progress, "the router was given")
    wanted = _MODEL_FILES if isinstance(model, wire.Model) else _ADAPTER_FILES
    for name in *wanted, *_autogptq_files(model):
        index_name = f"{name}.index.json"
        if not _only_cached(model, index_name, name) and (one := _fetch(model, name, on_progress)):
            return {name: one}
        if index := _fetch(model, index_name, lambda _: None):
            return _named_files(model, _listed_in(index), on_progress, "its index lists")
    raise StartError(
        f"{model.source} has no weights{_hint(model)}: it needs {' or '.join(wanted)}, "
        "whole or with an index"
    )


def _autogptq_files(model: Repository) -> list[str]:
    stated = json.loads(model.config_json or "{}").get("quantization_config") or {}
    if stated.get("quant_method") != "gptq":
        return []
    usual = f"gptq_model-{stated.get('bits')}bit-{stated.get('group_size')}g"
    stem = Path(str(stated.get("model_file_base_name") or usual)).name
    return [f"{stem}.safetensors", f"{stem}.bin"]


def _only_cached(model: Repository, name: str, other: str) -> bool:
    """Then the hub need not be asked again whether it has the other."""
    if Path(model.source).is_absolute():
        return False
    found = [
        try_to_load_from_cache(model.source, n, revision=model.revision) for n in (name, other)
    ]
    return isinstance(found[0], str) and not isinstance(found[1], str)


def _listed_in(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise StartError(f"{index} is not a valid index of weight files: {error!r:.200}") from None
    for name in names:
        if not (isinstance(name, str) and name.isprintable() and len(name.encode()) <= _NAME_BYTES):
            raise StartError(f"{index} lists {name!r:.80}, which is not the name of a file")
    if not names:
        raise StartError(f"{index} lists no weight files")
    return names


def _named_files(
    model: Repository, names: Sequence[str], on_progress: Callable[[float], None], why: str
) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for name in names:
        path = _fetch(model, name, lambda done: on_progress((len(paths) + done) / len(names)))
        if path is None:
            raise StartError(
                f"{model.source} lacks the weight file {name}{_hint(model)}, which {why}"
            )
        paths[name] = path
    return paths


def _hint(model: Repository) -> str:
    """A file that is not in the cache looks the same as a missing one while the hub is away."""
    return "" if Path(model.source).is_absolute() else " in the cache or within reach"


def _fetch(model: Repository, name: str, on_progress: Callable[[float], None]) -> Path | None:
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
        path = hf_hub_download(
            model.source,
            name,
            revision=model.revision,
            tqdm_class=Progress,
            local_files_only=is_offline_mode(),  # or it builds a client, and may fail at a proxy
        )
        return Path(path)
    except hub_errors.GatedRepoError:
        raise StartError(
            f"{model.source} is a gated model: set HF_TOKEN, where this shard runs, to a token "
            "that has access to it"
        ) from None
    except hub_errors.EntryNotFoundError:
        return None
    except Exception as error:
        raise StartError(f"cannot download {name} of {model.source}: {error}") from None
