"""Finds the checkpoint that a reload names, and refuses one that is not the same model's."""

import json
from typing import Any

from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2 import Sampling
from shardline_router.checkpoint.config import load_config, to_json
from shardline_router.checkpoint.end_tokens import end_token_ids, named_by_tokenizer
from shardline_router.checkpoint.generation import GenerationConfig
from shardline_router.checkpoint.gguf.repository import open_model
from shardline_router.checkpoint.tokenizer import load_tokenizer
from shardline_router.errors import StartError
from shardline_router.model import ServedModel
from shardline_router.settings import RouterSettings
from shardline_router.text.tokenizer import Tokenizer

# They say how weights are stored or were trained, or the end tokens are compared apart from them.
_FREE = "dtype", "quantization_config", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"


def resolve_successor(
    name: str, revision: str | None, served: ServedModel, settings: RouterSettings
) -> tuple[wire.Model, Sampling]:
    """Returns what shards are to load, and its defaults for sampling."""
    repository = open_model(name, revision)
    config = load_config(repository, settings.trust_remote_code, settings.hf_overrides)
    config_json, spec = to_json(config), wire.Model()
    _check_shape(name, json.loads(served.spec.config_json), json.loads(config_json))
    generation = GenerationConfig(repository, settings)
    named: set[int] = set(served.end_token_ids)  # With --tokenizer, the checkpoint's is unused.
    if not settings.tokenizer:
        pretrained = load_tokenizer(repository, settings)
        if difference := served.tokenizer.difference(Tokenizer(pretrained)):
            raise StartError(f"{name} has another {difference} than the model that is served")
        named = named_by_tokenizer(repository, pretrained)
    if not end_token_ids(repository, settings, config, generation, named) <= served.end_token_ids:
        raise StartError(f"{name} has other end tokens than the model that is served")
    spec.CopyFrom(served.spec)
    spec.source, spec.revision = repository.source, repository.revision(config_json)
    spec.config_json, spec.gguf_files[:] = config_json, repository.gguf_files
    spec.ClearField("files")
    return spec, generation.default_sampling()


def _check_shape(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """A field that only one has is a note that some tool left."""
    for key in sorted(ours.keys() & theirs.keys() - {*_FREE}):
        if ours[key] != theirs[key]:
            raise StartError(
                f"{name} has {key} {theirs[key]!r:.100}, and the model that is served has "
                f"{ours[key]!r:.100}; a reload needs the same shape"
            )
